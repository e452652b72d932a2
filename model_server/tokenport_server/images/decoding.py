"""An image's file as the pixels that a viewer would show. Its kind is read from its bytes, never from a label."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from itertools import islice

from PIL import Image, ImageOps, UnidentifiedImageError

# Of Pillow's other formats, some run programs, and few are meant for strangers' files.
_FORMATS = "PNG", "JPEG", "WEBP", "GIF"
_LONGEST_SIDE = 65_535  # only a PNG's can be longer, and resizing takes tens of bytes for each pixel along a side
_MOST_SCANS = 100  # of a JPEG. Each is a pass over all the pixels, and may take only a few bytes. Ten is usual.
_SCAN_HEADER = re.compile(rb"\xff\xda\x00(?:\x08\x01|\x0a\x02|\x0c\x03|\x0e\x04)")
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_DEPTH_AT = 24
# Pillow unpacks a colour profile and compressed notes as it opens a PNG, however many, and fails on a long one.
_COMPRESSED_CHUNK = re.compile(rb"iCCP|zTXt|iTXt[^\0]{1,79}\0[^\0]")


class BadImage(Exception):
    """The message says what is wrong with the image, as a sentence about "it"."""


def measure(data: bytes, most_pixels: int) -> tuple[int, int]:
    """The width and the height as they are stored. No pixel is decoded."""
    with _opened(data) as image:
        width, height = image.size
        is_jpeg = image.format in ("JPEG", "MPO")
    if width * height > most_pixels:
        raise BadImage(f"it has {width:,} by {height:,} pixels; the limit is {most_pixels:,} in all.")
    if max(width, height) > _LONGEST_SIDE:
        raise BadImage(f"it has {width:,} by {height:,} pixels; the limit is {_LONGEST_SIDE:,} along a side.")
    if is_jpeg and any(islice(_SCAN_HEADER.finditer(data), _MOST_SCANS, None)):
        raise BadImage(f"it is a JPEG of more than {_MOST_SCANS} scans. Save it again.")
    return width, height


def decode(data: bytes) -> Image.Image:
    """The first frame in RGB, upright, and on white where it is transparent."""
    with _opened(data) as opened:
        opened.load()
        with suppress(Exception):  # a camera's odd tags are no reason to refuse its photo
            ImageOps.exif_transpose(opened, in_place=True)
        if opened.format == "PNG" and opened.mode in ("L", "RGB") and "transparency" in opened.info:
            opened.info["transparency"] = _eight_bit_key(opened.info["transparency"], bits=data[_PNG_DEPTH_AT])
        image = _eight_bit(opened) if opened.mode.startswith("I") else opened
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


def _eight_bit(grey: Image.Image) -> Image.Image:
    """Pillow narrows 16-bit colours as it reads them, but would clip 16-bit greys."""
    import numpy as np

    levels = np.asarray(grey)
    return Image.fromarray(np.where(levels == grey.info.get("transparency", -1), 255, levels >> 8).astype(np.uint8))


def _eight_bit_key(key: int | tuple[int, ...], bits: int) -> int | tuple[int, ...]:
    """The colour that stands for transparent. Pillow brings a PNG's pixels to 8 bits, and leaves this as it was."""
    if isinstance(key, int):
        return key * 255 // (2**bits - 1)
    return tuple(level >> (bits - 8) for level in key)


def _without_compressed_notes(png: bytes) -> bytes:
    start = len(_PNG_SIGNATURE)
    kept = bytearray(png[:start])
    while start < len(png):
        end = start + 12 + int.from_bytes(png[start : start + 4])  # a chunk has a length, a type, data and a checksum
        if not _COMPRESSED_CHUNK.match(png, start + 4):
            kept += png[start:end]
        start = end
    return bytes(kept)


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    if data.startswith(_PNG_SIGNATURE):
        data = _without_compressed_notes(data)
    try:
        with Image.open(BytesIO(data), formats=_FORMATS) as image:
            yield image
    except UnidentifiedImageError:
        raise BadImage("it is not a PNG, JPEG, WebP or GIF file.") from None
    except Image.DecompressionBombError:
        raise BadImage("it has too many pixels.") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's readers raise many kinds
        raise BadImage("its file is damaged or cut short.") from error
