"""The failures that a user can act on."""


def one_line(text: str) -> str:
    """A checkpoint's line breaks and terminal escapes, shown as text."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


class EffortError(Exception):
    """A job cannot be done. The message is one line and names the cause."""

    def __str__(self) -> str:
        return one_line(super().__str__())


class NonFiniteError(EffortError):
    """A weight is NaN or infinite once it is rounded to fp16."""

    def __init__(self, tensor: str = "the matrix") -> None:
        super().__init__(f"{tensor} holds a NaN, an infinity or a value past fp16's 65504")


class BackendError(EffortError):
    """A back end does not run here, or gave a wrong result."""
