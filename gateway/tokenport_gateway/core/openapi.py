"""The description behind /docs, made from the same types that read the bodies."""

from collections.abc import Sequence
from functools import cache
from importlib.metadata import version

import msgspec
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route as AsgiRoute
from starlette.routing import compile_path

from tokenport_gateway.core.body import JsonObject
from tokenport_gateway.core.routes import Route


def describe(routes: Sequence[Route]) -> JsonObject:
    bodies = [route.body for route in routes if route.body]
    references, components = msgspec.json.schema_components(bodies, ref_template="#/components/schemas/{name}")
    schemas = dict(zip(bodies, references, strict=True))
    paths = {}
    for route in routes:
        _, path, variables = compile_path(route.path)
        operation: JsonObject = {
            "summary": route.handler.__doc__,
            "parameters": [
                {"name": v, "in": "path", "required": True, "schema": {"type": "string"}} for v in variables
            ],
            "responses": {"200": {"description": "The answer."}, "default": {"description": "An error."}},
        }
        if route.body:
            content: JsonObject = {"schema": schemas[route.body], "example": route.body.example}
            operation["requestBody"] = {"required": True, "content": {"application/json": content}}
        paths[path] = {route.method.lower(): operation}
    info = {"title": "tokenport", "version": version("tokenport")}
    shared = {"schemas": components, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}}
    access = {"servers": [{"url": "./"}], "security": [{}, {"key": []}]}  # relative, for a proxy's path prefix
    return {"openapi": "3.1.0", "info": info, "paths": paths, "components": shared, **access}


def documentation(routes: Sequence[Route]) -> list[AsgiRoute]:
    """/docs and what it reads. Neither handler is a coroutine, so each runs in a thread."""
    described = cache(lambda: describe(routes))

    def description(_: Request) -> Response:
        return JSONResponse(described())

    def page(_: Request) -> Response:
        from fastapi.openapi.docs import get_swagger_ui_html  # late: FastAPI takes memory, and nothing else needs it

        return get_swagger_ui_html(openapi_url="openapi.json", title="tokenport")

    return [AsgiRoute("/openapi.json", description), AsgiRoute("/docs", page)]
