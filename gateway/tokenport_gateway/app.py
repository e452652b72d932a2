"""The gateway as an ASGI application. A new dialect is one package, and one entry in ROUTES."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route as AsgiRoute
from starlette.types import ASGIApp

from tokenport._access.limiter import Limiter
from tokenport._access.reloading import Reloader, in_background
from tokenport._hosts import AllowedHosts
from tokenport._keys import Keys
from tokenport._load import ByteBudget
from tokenport._pool import Pool
from tokenport_gateway import anthropic, native, openai, responses
from tokenport_gateway.core.access import KeyCheck
from tokenport_gateway.core.edge import Edge
from tokenport_gateway.core.errors import ApiError, ErrorShape, openai_error
from tokenport_gateway.core.intake import Garbage, Refusal
from tokenport_gateway.core.lag import Lag
from tokenport_gateway.core.metrics import Metrics
from tokenport_gateway.core.openapi import documentation
from tokenport_gateway.core.routes import Endpoint, Route
from tokenport_gateway.core.scrape import Neighbours, Scrape
from tokenport_gateway.core.watch import Watch
from tokenport_gateway.limits import HttpLimits
from tokenport_gateway.playground import GrpcPort, Playground

ROUTES = (*openai.ROUTES, *responses.ROUTES, *anthropic.ROUTES, *native.ROUTES)


def create_app(
    pool: Pool,
    cors_origins: Sequence[str],
    hosts: AllowedHosts,
    ping_seconds: float,
    admin_routes: Sequence[Route],
    keys: Keys,
    limits: HttpLimits,
    neighbours: Neighbours,
    grpc_port: GrpcPort,
    limiter: Limiter,
    reloader: Reloader,
) -> ASGIApp:
    routes, metrics = (*ROUTES, *admin_routes), Metrics()
    lag = Lag(lambda: metrics.open_requests)
    scrape, shared = (
        Scrape(metrics, pool, neighbours),
        (ByteBudget(limits.max_total_body_size), Garbage(), lag, limiter),
    )

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        async with (
            pool,
            in_background(scrape.run()),
            in_background(lag.run()),
            in_background(limiter.run()),
            in_background(reloader.run()),
        ):
            yield

    app = Starlette(
        routes=[
            *(AsgiRoute(r.path, Endpoint(r, pool, ping_seconds, limits, *shared), methods=[r.method]) for r in routes),
            AsgiRoute("/metrics", scrape.answer),
            *documentation(routes),
        ],
        exception_handlers={404: _no_such_route, 405: _no_such_route},  # type: ignore[dict-item]
        lifespan=lifespan,
    )
    guarded = Playground(KeyCheck(app, keys, _error_shape), grpc_port)
    return Watch(Edge(guarded, cors_origins, hosts, _error_shape, has_keys=bool(keys)), app.routes, metrics)


async def _no_such_route(request: Request, error: HTTPException) -> Response:
    path = request.scope["path"]
    code = "not_found" if error.status_code == 404 else "method_not_allowed"
    failure = ApiError(error.status_code, code, f"There is no route {request.method} {path}. /docs lists the routes.")
    response = Refusal(failure, _error_shape(path))
    response.headers.update(error.headers or {})
    return response


def _error_shape(path: str) -> ErrorShape:
    """For a failure that comes before any route is chosen."""
    return next((route.error_shape for route in ROUTES if path.startswith(route.path)), openai_error)
