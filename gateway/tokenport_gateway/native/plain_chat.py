"""/chat: a raw prompt in, and a stream of plain text out, for scripts that parse nothing."""

from tokenport.v1 import inference_pb2 as pb
from tokenport_gateway.core.body import Int32
from tokenport_gateway.core.errors import ApiError
from tokenport_gateway.core.relay import Encoder, Streamed
from tokenport_gateway.core.routes import Context
from tokenport_gateway.openai.shared import ChoicesBody


class PlainChatBody(ChoicesBody, kw_only=True):
    input: str
    max_new_tokens: Int32 | None = None

    example = {"input": "The capital of France is", "temperature": 0.7, "max_new_tokens": 16}
    refused = {**ChoicesBody.refused, "n": (1,)}

    def params(self) -> dict[str, str]:
        limit = {} if self.max_new_tokens is None else {"max_tokens": "max_new_tokens"}
        return super().params() | {"prompt": "input"} | limit


async def answer(body: PlainChatBody, context: Context) -> Streamed:
    """Continue a raw prompt, as a stream of plain text."""
    request = await context.prepare(lambda: body.request(prompt=body.input, request_id=context.request_id))
    if body.max_new_tokens is not None:
        request.max_tokens = body.max_new_tokens
    return Streamed([request], _PlainText())


class _PlainText(Encoder):
    """Every byte is the answer's, so there is no room for a ping or an error."""

    media_type = b"text/plain; charset=utf-8"
    ping = b""

    def start(self, accepted: pb.Accepted) -> bytes:
        return b""

    def delta(self, prompt: int, piece: pb.Choice) -> bytes:
        return piece.text.encode()

    def end(self, usage: pb.Usage) -> bytes:
        return b""

    def fail(self, error: ApiError) -> None:
        return None
