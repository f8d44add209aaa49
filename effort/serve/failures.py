"""A refusal or a failure. Each API gives it a shape of its own."""

import contextlib
from collections.abc import Iterator

from effort.errors import EffortError
from effort.text.lengths import ContextError

TOO_LONG = "context_length_exceeded"


class ApiError(EffortError):
    """`param` names the request's field that is at fault."""

    def __init__(
        self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code


def unsupported(what: str, param: str) -> ApiError:
    return ApiError(f"{what} is not supported", param, code="unsupported_parameter")


def unexpected() -> ApiError:
    return ApiError("the server failed: its log says why", status=500)


@contextlib.contextmanager
def blaming(param: str) -> Iterator[None]:
    """Whatever is refused inside is the fault of this field."""
    try:
        yield
    except ApiError:
        raise
    except EffortError as error:
        code = TOO_LONG if isinstance(error, ContextError) else None
        raise ApiError(str(error), param, code=code) from None
