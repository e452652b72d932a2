"""OpenAI's Responses, without stored state."""

from tokenport_gateway.core.body import JsonObject
from tokenport_gateway.core.relay import Streamed
from tokenport_gateway.core.routes import Context, Route
from tokenport_gateway.responses.reply import ResponseWriter
from tokenport_gateway.responses.request import ResponsesBody, generation


async def answer(body: ResponsesBody, context: Context) -> JsonObject | Streamed:
    """Answer in OpenAI's Responses format, whole or as a stream. Nothing is stored."""
    request = await context.prepare(lambda: generation(body, context.request_id))
    writer = ResponseWriter(body, context.request_id)
    if body.stream:
        return Streamed([request], writer)
    return writer.whole(await context.pool.generate(request))


ROUTES = (Route("/v1/responses", answer, ResponsesBody),)
