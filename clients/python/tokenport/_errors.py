"""Failed calls, as typed exceptions."""

import grpc
from google.rpc import error_details_pb2, status_pb2


class TokenportError(Exception):
    """A call failed. `reason` is a stable name, such as CONTEXT_LENGTH_EXCEEDED.

    `field` is the path of the field at fault in the protobuf request, or empty.
    """

    def __init__(self, message: str, *, reason: str = "", field: str = "") -> None:
        super().__init__(message)
        self.reason = reason
        self.field = field


class InvalidRequestError(TokenportError):
    """The request was refused, and would be refused again."""


class ModelNotFoundError(InvalidRequestError):
    """The server has no model of that name."""


class AuthenticationError(TokenportError):
    """The server wants an API key, and got none that it knows."""


class UnavailableError(TokenportError):
    """No server could answer. The same request may work later."""


class OverloadedError(TokenportError):
    """Every server's queue is full, or the key is at a limit (RATE_LIMITED). The same request may work shortly."""


class DeadlineExceededError(TokenportError):
    """The call took longer than its timeout."""


class InvalidAnswerError(TokenportError):
    """`parse` got an answer that was cut short, or that the class's own validators refuse. `text` is that answer."""

    def __init__(self, message: str, text: str = "") -> None:
        super().__init__(message, reason="INVALID_ANSWER")
        self.text = text


_BY_CODE: dict[grpc.StatusCode, type[TokenportError]] = {
    grpc.StatusCode.INVALID_ARGUMENT: InvalidRequestError,
    grpc.StatusCode.NOT_FOUND: ModelNotFoundError,
    grpc.StatusCode.UNAUTHENTICATED: AuthenticationError,
    grpc.StatusCode.UNAVAILABLE: UnavailableError,
    grpc.StatusCode.DEADLINE_EXCEEDED: DeadlineExceededError,
}


def from_rpc(error: grpc.RpcError) -> TokenportError:
    """Read a failed call's status. A failure of gRPC itself has no details, so its code stands as the reason."""
    info, bad_request = error_details_pb2.ErrorInfo(), error_details_pb2.BadRequest()
    for key, value in error.trailing_metadata() or ():
        if key == "grpc-status-details-bin":
            for detail in status_pb2.Status.FromString(value).details:
                detail.Unpack(info)  # leaves a message of another type alone
                detail.Unpack(bad_request)
    code, message = error.code(), error.details() or ""
    if code == grpc.StatusCode.RESOURCE_EXHAUSTED and not info.reason:  # gRPC's own cap on a message's size
        return InvalidRequestError(message, reason="REQUEST_TOO_LARGE")
    if info.reason in ("OVERLOADED", "RATE_LIMITED"):
        return OverloadedError(message, reason=info.reason)
    field = bad_request.field_violations[0].field if bad_request.field_violations else ""
    return _BY_CODE.get(code, TokenportError)(message, reason=info.reason or code.name, field=field)
