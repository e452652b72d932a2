"""A failed request, apart from any dialect's way of writing it."""

import logging
import re
from collections.abc import Callable, Mapping

from tokenport import DeadlineExceededError, InvalidRequestError, ModelNotFoundError, TokenportError, UnavailableError
from tokenport._load import NO_ROOM

_log = logging.getLogger(__name__)
# At these words Claude Code drops an image and goes on. Otherwise it stays, and fails every later request.
IMAGE_REFUSED = "Could not process image"
_REFUSED_IMAGE = re.compile(
    rf"{IMAGE_REFUSED} (\S+): "
)  # the model server calls an image by the name that it was given
_OPENAI_TYPES = {429: "rate_limit_error"}


class ApiError(Exception):
    """`param` is the field at fault, as the caller spelled it."""

    def __init__(
        self, status: int, code: str, message: str, param: str | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param
        self.headers = headers


ErrorShape = Callable[[ApiError], object]


def invalid(param: str, problem: str) -> ApiError:
    return ApiError(400, "invalid_value", f"{param}: {problem}", param)


def unsupported(param: str, problem: str) -> ApiError:
    return ApiError(400, "unsupported", f"{param}: {problem}", param)


def too_large(message: str) -> ApiError:
    return ApiError(413, "request_too_large", message)


def no_room() -> ApiError:
    return ApiError(429, "overloaded", NO_ROOM)


def falling_behind() -> ApiError:
    return ApiError(429, "overloaded", "The gateway has more streams than it can relay. Try again shortly.")


def shutting_down() -> ApiError:
    return ApiError(503, "unavailable", "The gateway is shutting down. Try again shortly.")


def wrong_backend_key(status: int) -> ApiError:
    return ApiError(status, "backend_key", "The model server refuses this gateway. Check its --backend-key.")


def explain(error: Exception, param: Callable[[str], str]) -> ApiError:
    """Word any failure for the caller. `param` turns a path into the protobuf request into the dialect's name."""
    match error:
        case ApiError():
            return error
        case ModelNotFoundError():
            return ApiError(404, "model_not_found", str(error), "model")
        case InvalidRequestError():
            status = 413 if error.reason == "REQUEST_TOO_LARGE" else 400
            image = _REFUSED_IMAGE.match(str(error))
            return ApiError(status, error.reason.lower(), str(error), image[1] if image else param(error.field) or None)
        case TokenportError(reason="OVERLOADED"):
            return ApiError(429, "overloaded", str(error))
        case TokenportError(reason="RATE_LIMITED"):  # this and the next are about the gateway's own key
            return ApiError(429, "rate_limit_exceeded", str(error))
        case TokenportError(reason="MODEL_NOT_ALLOWED"):
            return ApiError(403, "model_not_allowed", str(error), "model")
        case TokenportError(reason="MODEL_ASLEEP"):
            return ApiError(503, "model_asleep", str(error), "model")
        case TokenportError(reason="ADMIN_OFF"):
            return ApiError(403, "admin_off", "This route is off. Start the model server with --admin-key too.")
        case TokenportError(reason="READER_STALLED"):
            return ApiError(408, "reader_stalled", str(error))
        case TokenportError(reason="INVALID_KEY"):  # not a 401, since the caller's own key is good
            return wrong_backend_key(502)
        case UnavailableError():  # gRPC's own words would show the backend's address
            return ApiError(503, "unavailable", "No model server is available. Try again shortly.")
        case DeadlineExceededError():
            return ApiError(504, "timeout", "The model server took too long.")
        case TokenportError(reason="INTERNAL" | "MODEL_LOAD_FAILED"):
            return ApiError(500, error.reason.lower(), str(error))
    _log.error("A request failed.", exc_info=error)
    return ApiError(500, "internal", "The request failed; the gateway's log has the cause.")


def openai_error(error: ApiError) -> dict[str, dict[str, str | None]]:
    """The shape of every route but Anthropic's."""
    kind = _OPENAI_TYPES.get(error.status, "server_error" if error.status >= 500 else "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}
