"""Anthropic's Messages."""

from tokenport.v1 import inference_pb2 as pb
from tokenport_gateway.anthropic.reply import MessageEvents, anthropic_error, whole_message
from tokenport_gateway.anthropic.request import MessagesBody, generation
from tokenport_gateway.core.body import JsonObject
from tokenport_gateway.core.relay import Streamed
from tokenport_gateway.core.routes import Context, Route


async def answer(body: MessagesBody, context: Context) -> JsonObject | Streamed:
    """Answer in Anthropic's Messages format, whole or as a stream. A final assistant turn is continued."""
    request = await context.prepare(lambda: generation(body, context.request_id))
    if body.stream:
        return Streamed([request], MessageEvents(context.request_id))
    return whole_message(context.request_id, await context.pool.generate(request))


async def count_tokens(body: MessagesBody, context: Context) -> JsonObject:
    """Count the prompt tokens of a Messages request."""
    fields: JsonObject = {"model": body.model, "add_special_tokens": body.add_special_tokens}
    request = await context.prepare(lambda: pb.TokenizeRequest(chat=generation(body, "").chat, **fields))
    response = await context.pool.call("Tokenize", request)
    return {"input_tokens": len(response.token_ids)}


ROUTES = (
    Route("/v1/messages", answer, MessagesBody, anthropic_error),
    Route("/v1/messages/count_tokens", count_tokens, MessagesBody, anthropic_error),
)
