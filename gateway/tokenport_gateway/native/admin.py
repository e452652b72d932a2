"""The routes that need the admin key."""

from collections.abc import Callable

from tokenport._keys import bears_key
from tokenport_gateway.core.body import Body, JsonObject
from tokenport_gateway.core.errors import ApiError
from tokenport_gateway.core.routes import Context, Route
from tokenport_gateway.native.training import training_routes


def admin_routes(admin_key: str | None, stop: Callable[[], None]) -> tuple[Route, ...]:
    def admin_key_of(context: Context) -> str:
        if not admin_key:
            raise ApiError(403, "admin_off", "This route is off. Start the server with --admin-key.")
        if not bears_key(context.headers.get("authorization", ""), admin_key):
            raise ApiError(401, "invalid_key", "This route needs the header `Authorization: Bearer ADMIN_KEY`.")
        return admin_key

    async def shut_down(_: Body, context: Context) -> JsonObject:
        """Stop the server. Needs the admin key."""
        admin_key_of(context)
        stop()
        return {"status": "stopping"}

    return Route("/shutdown", shut_down, acts=True), *training_routes(admin_key_of)
