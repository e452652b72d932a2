"""POST /shutdown. It acts on the gateway itself, and takes no body."""

from collections.abc import Callable

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tokenport._keys import bears_key
from tokenport_gateway.core.errors import ApiError, openai_error
from tokenport_gateway.core.intake import ErrorResponse


def shutdown_route(admin_key: str | None, stop: Callable[[], None]) -> Route:
    async def shut_down(request: Request) -> Response:
        if not admin_key:
            refusal = ApiError(403, "admin_off", "This route is off. Start the server with --admin-key.")
        elif not bears_key(request.headers.get("authorization", ""), admin_key):
            refusal = ApiError(401, "invalid_key", "This route needs the header `Authorization: Bearer ADMIN_KEY`.")
        else:
            stop()
            return JSONResponse({"status": "stopping"})
        return ErrorResponse(refusal, openai_error)

    return Route("/shutdown", shut_down, methods=["POST"])
