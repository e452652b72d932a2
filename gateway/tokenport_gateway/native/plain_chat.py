"""/chat: a raw prompt in, and a stream of plain text out, for scripts that parse nothing."""

from tokenport.v1 import inference_pb2 as pb
from tokenport_gateway.core.errors import ApiError, unsupported
from tokenport_gateway.core.relay import Encoder, Streamed
from tokenport_gateway.core.routes import Context
from tokenport_gateway.openai.shared import ChoicesBody


class PlainChatBody(ChoicesBody, kw_only=True):
    input: str

    example = {"input": "The capital of France is", "temperature": 0.7, "max_new_tokens": 16}

    def params(self) -> dict[str, str]:
        return super().params() | {"prompt": "input"}


async def answer(body: PlainChatBody, context: Context) -> Streamed:
    """Continue a raw prompt, as a stream of plain text."""
    if body.choice_count not in (None, 1):
        raise unsupported(body.param("n"), "a stream of plain text holds one choice.")
    request = await context.prepare(lambda: body.request(prompt=body.input, request_id=context.request_id))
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
