"""What a model server takes from its callers. Each field is a flag, and its note is the flag's help."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from tokenport_server.options import Flag


@dataclass(frozen=True, kw_only=True)
class RequestLimits:
    max_queue: Annotated[int, "The most requests that wait for their first token. More are refused at once."] = 2048
    max_rpc_size: Annotated[int, "The largest gRPC request."] = 64 * 2**20
    max_total_rpc_size: Annotated[int, "The most bytes of all gRPC requests in progress. More are refused."] = 2**28
    max_messages: Annotated[int, "The most messages in a chat."] = 16_384
    max_token_ids: Annotated[int, "The most token ids in a prompt, in a resume, or to detokenize."] = 2**22
    max_tools: Annotated[int, "The most tools in a chat."] = 1024
    max_stops: Annotated[int, "The most stop strings in a request."] = 256
    max_stop_length: Annotated[int, "The most characters in a stop string."] = 1024
    max_choices: Annotated[int, "The largest n."] = 128
    max_inputs: Annotated[int, "The most texts to embed or rerank in a request."] = 10_000
    max_schema_length: Annotated[int, "The most characters in an output format, or in all tools together."] = 500_000
    max_schema_keys: Annotated[int, "The most JSON keys in an output format, or in all tools together."] = 15_000
    max_images: Annotated[int, "The most images in a chat."] = 256
    max_image_pixels: Annotated[int, "The most pixels in an image."] = 2**26
    image_host: Annotated[
        Sequence[str],
        Flag("A host that images may be fetched from. Repeat it for several.", "host and port", section="Limits"),
    ] = ()
    max_fetched_size: Annotated[int, "The most bytes of images that are fetched for a request."] = 32 * 2**20
    image_fetch_seconds: Annotated[int, "The longest that fetching a request's images may take."] = 10
    stall_seconds: Annotated[int, "Cut off a caller that has let its buffers fill, and reads nothing for so long."] = 30
