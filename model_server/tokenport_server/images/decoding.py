"""An image's file as the pixels that a viewer would show. Its kind is read from its bytes, never from a label."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO

from PIL import Image, ImageOps, UnidentifiedImageError

_FORMATS = (
    "PNG",
    "JPEG",
    "WEBP",
    "GIF",
)  # of Pillow's others, some run programs, and few are meant for strangers' files


class BadImage(Exception):
    """The message says what is wrong with the image, as a sentence about "it"."""


def measure(data: bytes, most_pixels: int) -> tuple[int, int]:
    """The width and the height as they are stored, from the header alone."""
    with _opened(data) as image:
        width, height = image.size
    if width * height > most_pixels:
        raise BadImage(f"it has {width:,} by {height:,} pixels; the limit is {most_pixels:,} in all.")
    return width, height


def decode(data: bytes) -> Image.Image:
    """The first frame in RGB, upright, and on white where it is transparent."""
    with _opened(data) as opened:
        opened.load()
        with suppress(Exception):  # a camera's odd tags are no reason to refuse its photo
            ImageOps.exif_transpose(opened, in_place=True)
        image = _eight_bit(opened) if opened.mode.startswith("I") else opened
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


def _eight_bit(grey: Image.Image) -> Image.Image:
    """Pillow narrows 16-bit colours as it reads them, but would clip 16-bit greys."""
    import numpy as np

    levels = np.asarray(grey)
    return Image.fromarray(np.where(levels == grey.info.get("transparency", -1), 255, levels >> 8).astype(np.uint8))


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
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
