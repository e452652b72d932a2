"""A request's images, from their parts to files that are known to decode. Cheap checks of all come before dear ones."""

import asyncio
from collections import OrderedDict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from hashlib import sha256

from google.protobuf.message import Message

from tokenport._load import in_thread
from tokenport.v1 import inference_pb2 as pb
from tokenport_server.errors import IMAGE_REFUSED, Reason, RequestError
from tokenport_server.files.fingerprint import short_digest
from tokenport_server.images.decoding import BadImage, decode, measure
from tokenport_server.images.layouts import Grid, Layout
from tokenport_server.limits import RequestLimits
from tokenport_server.text.encoder import ServedEncoder
from tokenport_server.text.model import ServedModel
from tokenport_server.text.request import Image

Parts = dict[str, pb.ContentPart]  # by their paths
Images = dict[str, Image | str]  # by the paths of their parts; a text is the refusal of one that is skippable

_KNOWN_IMAGES = 4096
_LONGEST_NAME = 256


def image_parts(request: Message) -> Parts:
    messages = request.chat.messages if isinstance(request, pb.GenerateRequest | pb.TokenizeRequest) else ()
    return {
        f"chat.messages[{at}].content[{index}]": part
        for at, message in enumerate(messages)
        for index, part in enumerate(message.content)
        if part.HasField("image")
    }


@dataclass(frozen=True)
class _File:
    data: bytes
    digest: bytes


class ImageReader:
    """It belongs to the event loop."""

    def __init__(self, limits: RequestLimits) -> None:
        self._limits = limits
        self._decoder = ThreadPoolExecutor(1, "images")  # decoded pixels take up to a gigabyte, so images take turns
        # A chat sends its images again at each turn. These are the upright sizes of those that have decoded.
        self._sizes: OrderedDict[bytes, tuple[int, int]] = OrderedDict()

    async def read(self, parts: Parts, model: ServedModel, salt: bytes) -> Images:
        images: Images = {}

        @contextmanager
        def refusing(path: str, reason: Reason = Reason.INVALID_VALUE) -> Iterator[None]:
            try:
                yield
            except BadImage as error:
                if not (image := parts[path].image).skippable:
                    name = image.name[:_LONGEST_NAME] or path
                    raise RequestError(f"{IMAGE_REFUSED} {name}: {error}", path, reason) from None
                images[path] = f"{IMAGE_REFUSED}: {error}"

        layout = None if isinstance(model, ServedEncoder) else model.layout
        for count, path in enumerate(parts, 1):
            with refusing(path, Reason.INVALID_VALUE if layout else Reason.UNSUPPORTED):
                if not layout:
                    raise BadImage("this model reads only text.")
                if count > self._limits.max_images:
                    raise BadImage(f"the chat has {len(parts):,} images; the limit is {self._limits.max_images:,}.")
        if not layout:
            return images

        files, tokens, context = {}, 0, model.info.context_length
        deadline = asyncio.get_running_loop().time() + self._limits.image_fetch_seconds
        fetchable = self._limits.max_fetched_size
        salt += short_digest(vars(layout)).encode()  # a cache's folder outlives a change to the processor's settings
        for path in [path for path in parts if path not in images]:
            with refusing(path):
                if (image := parts[path].image).HasField("url"):
                    data = await self._fetch(image.url, fetchable, deadline)
                    fetchable -= len(data)
                else:
                    data = image.data
                files[path], size = await in_thread(len(data), partial(self._look_at, data, salt))
                tokens += sum(layout.runs(_grid(layout, size)))
            if tokens > context:
                message = f"The prompt's images have at least {tokens:,} tokens; this model takes {context:,}."
                raise RequestError(message, "chat.messages", Reason.CONTEXT_LENGTH_EXCEEDED)
        for path, file in files.items():
            if path not in images:
                with refusing(path):
                    images[path] = Image(file.data, file.digest, _grid(layout, await self._upright_size(file)))
        return images

    async def _fetch(self, url: str, most_bytes: int, deadline: float) -> bytes:
        from tokenport_server.images.fetching import fetch  # it brings an HTTP client

        return await fetch(url, self._limits.image_host, most_bytes, deadline)

    def _look_at(self, data: bytes, salt: bytes) -> tuple[_File, tuple[int, int]]:
        """The digest covers the cache's salt, or the time of an answer would tell what others have sent."""
        size, digest = measure(data, self._limits.max_image_pixels), sha256(sha256(salt).digest())
        digest.update(data)
        return _File(data, digest.digest()), size

    async def _upright_size(self, file: _File) -> tuple[int, int]:
        sizes, loop = self._sizes, asyncio.get_running_loop()
        size = sizes.pop(file.digest, None) or await loop.run_in_executor(self._decoder, lambda: decode(file.data).size)
        sizes[file.digest] = size
        if len(sizes) > _KNOWN_IMAGES:
            sizes.popitem(last=False)
        return size


def _grid(layout: Layout, size: tuple[int, int]) -> Grid:
    if not all(grid := layout.grid(*size)):
        raise BadImage(f"at {size[0]:,} by {size[1]:,} pixels, it is too narrow for this model.")
    return grid
