"""The failures that a user can act on."""


class EffortError(Exception):
    """A job cannot be done. The message is one line and names the cause."""


class NonFiniteError(EffortError):
    """A weight is NaN or infinite once it is rounded to fp16."""

    def __init__(self, tensor: str = "the matrix") -> None:
        super().__init__(f"{tensor} holds a NaN, an infinity or a value past fp16's 65504")


class BackendError(EffortError):
    """A back end does not run here, or gave a wrong result."""
