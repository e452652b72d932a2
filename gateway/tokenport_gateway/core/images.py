"""An image in a body, as a protobuf part. Only the model server looks into its bytes, or fetches its address."""

import binascii
import re
from urllib.parse import unquote_to_bytes

import msgspec

from tokenport.v1 import inference_pb2 as pb
from tokenport_gateway.core.errors import IMAGE_REFUSED, ApiError

_DATA_URL = re.compile(r"\s*data:([^,]{0,256}),", re.IGNORECASE)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class ImageUrl(msgspec.Struct):
    url: str | None = None


def image_at(url: str | None, path: str, skippable: bool = False) -> pb.ContentPart:
    """The media type in a data URL is often wrong, and is not read."""
    if not url:
        return _refused("it has neither data nor a URL. This server stores no files to refer to.", path, skippable)
    if not (head := _DATA_URL.match(url)):
        return pb.ContentPart(image=pb.Image(url=url.strip(), name=path, skippable=skippable))
    if head[1].lower().rstrip().endswith("base64"):
        return image_in_base64(url, path, skippable)
    return _file(unquote_to_bytes(url[head.end() :]), path, skippable)


def image_in_base64(text: str, path: str, skippable: bool = False) -> pb.ContentPart:
    """As tools write it: in either alphabet, with line breaks or escapes, without padding, or as a data URL."""
    letters = unquote_to_bytes(text[head.end() :] if (head := _DATA_URL.match(text)) else text)
    letters = letters.translate(_FROM_URL_SAFE, b" \t\r\n=")
    try:
        data = binascii.a2b_base64(letters + b"=" * (-len(letters) % 4), strict_mode=True)
    except binascii.Error:
        return _refused("its data is not base64.", path, skippable)
    return _file(data, path, skippable)


def _file(data: bytes, path: str, skippable: bool) -> pb.ContentPart:
    if not data:
        return _refused("its data is empty.", path, skippable)
    return pb.ContentPart(image=pb.Image(data=data, name=path, skippable=skippable))


def _refused(problem: str, path: str, skippable: bool) -> pb.ContentPart:
    if skippable:
        return pb.ContentPart(text=f"{IMAGE_REFUSED}: {problem}")
    raise ApiError(400, "invalid_value", f"{IMAGE_REFUSED} {path}: {problem}", path)
