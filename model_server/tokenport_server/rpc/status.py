"""Failures as gRPC statuses, with the details that the proto promises."""

import functools
import logging
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias, TypeVar

import grpc
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from tokenport._access.limiter import RateLimited
from tokenport_server.errors import Reason, RequestError

log = logging.getLogger(__name__)

Response = TypeVar("Response")
Context: TypeAlias = grpc.aio.ServicerContext

_CODES = {
    Reason.INVALID_VALUE: grpc.StatusCode.INVALID_ARGUMENT,
    Reason.UNSUPPORTED: grpc.StatusCode.INVALID_ARGUMENT,
    Reason.CONTEXT_LENGTH_EXCEEDED: grpc.StatusCode.INVALID_ARGUMENT,
    Reason.SCHEMA_MISMATCH: grpc.StatusCode.INVALID_ARGUMENT,
    Reason.MODEL_NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    Reason.MODEL_LOAD_FAILED: grpc.StatusCode.FAILED_PRECONDITION,
    Reason.MODEL_ASLEEP: grpc.StatusCode.FAILED_PRECONDITION,
    Reason.FINGERPRINT_MISMATCH: grpc.StatusCode.FAILED_PRECONDITION,
    Reason.MODEL_NOT_ALLOWED: grpc.StatusCode.PERMISSION_DENIED,
    Reason.RATE_LIMITED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Reason.ADMIN_OFF: grpc.StatusCode.PERMISSION_DENIED,
    Reason.INVALID_KEY: grpc.StatusCode.UNAUTHENTICATED,
    Reason.OVERLOADED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Reason.READER_STALLED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Reason.UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    Reason.INTERNAL: grpc.StatusCode.INTERNAL,
}
# Clients drop trailers above 8 KiB, and a message travels in them three times, once percent-encoded.
_MOST_MESSAGE_BYTES = 1000


class LimitError(RequestError):
    def __init__(self, limited: RateLimited) -> None:
        super().__init__(str(limited), reason=Reason.RATE_LIMITED)
        self.seconds, self.headers = limited.seconds, limited.headers


def reports_errors(
    handler: Callable[[Any, Any, Context], Awaitable[Response]],
) -> Callable[[Any, Any, Context], Awaitable[Response]]:
    """Turn a handler's exceptions into statuses. A bug's own words go only to the log."""

    @functools.wraps(handler)
    async def guarded(service: Any, request: Any, context: Context) -> Response:
        try:
            return await handler(service, request, context)
        except RequestError as error:
            failure = error
        except grpc.aio.BaseError:  # a write to a caller that has left
            raise
        except Exception:
            log.exception("%s failed", handler.__name__)
            failure = RequestError("The server failed on this request; its log says why.", reason=Reason.INTERNAL)
        return await abort(context, failure)

    return guarded


async def abort(context: Context, error: RequestError) -> Any:
    status = rpc_status.to_status(_status(error))
    headers = error.headers if isinstance(error, LimitError) else {}
    return await context.abort(status.code, status.details, (*status.trailing_metadata, *headers.items()))


def _status(error: RequestError) -> status_pb2.Status:
    message = str(error).encode(errors="replace")[:_MOST_MESSAGE_BYTES].decode(errors="ignore")
    status = status_pb2.Status(code=_CODES[error.reason].value[0], message=message)
    status.details.add().Pack(error_details_pb2.ErrorInfo(reason=error.reason, domain="tokenport"))
    if isinstance(error, LimitError):
        status.details.add().Pack(error_details_pb2.RetryInfo(retry_delay={"seconds": error.seconds}))
    if error.field:
        violation = error_details_pb2.BadRequest.FieldViolation(field=error.field, description=message)
        status.details.add().Pack(error_details_pb2.BadRequest(field_violations=[violation]))
    return status
