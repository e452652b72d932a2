"""A file reads as what a viewer shows, however it was saved."""

import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.images.pictures import drawn, saved
from tokenport_server.images.decoding import BadImage, decode, measure

PICTURE = drawn()
GREY = PICTURE.convert("L")


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def see_through(mode):
    """Black where it is transparent, as editors save it."""
    image = PICTURE.convert(mode)
    image.paste(0, (0, 0, 45, 60))
    return image


def half_white(image):
    image = image.convert("RGB")
    image.paste("white", (0, 0, 45, 60))
    return image


def palette_with_a_hole():
    image = PICTURE.quantize(255)
    image.paste(255, (0, 0, 45, 60))
    return image


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def with_long_note(kind, head):
    """As editors keep their own document in a PNG. It comes both before the pixels and after them."""
    file, note = saved(PICTURE), chunk(kind, head + zlib.compress(bytes(2**21)))
    return file[:33] + note + file[33:-12] + note + file[-12:]


FILES = {
    "png": (saved(PICTURE), PICTURE),
    "jpeg": (saved(PICTURE, "JPEG", quality=98, subsampling=0, progressive=True), PICTURE),
    "webp": (saved(PICTURE, "WEBP", lossless=True), PICTURE),
    "animation": (saved(PICTURE, "GIF", save_all=True, append_images=[drawn(seed=1)]), PICTURE),
    "two photos in one": (
        saved(PICTURE, "MPO", save_all=True, append_images=[drawn(seed=1)], quality=98, subsampling=0),
        PICTURE,
    ),
    "on its side": (saved(PICTURE.rotate(90, expand=True), "JPEG", exif=turned(6), quality=98, subsampling=0), PICTURE),
    "mirrored": (saved(PICTURE.transpose(Image.Transpose.FLIP_LEFT_RIGHT), exif=turned(2)), PICTURE),
    "odd tags": (saved(PICTURE, exif=b"Exif\0\0nonsense"), PICTURE),
    "long note": (with_long_note(b"zTXt", b"Source\0\0"), PICTURE),
    "long note in UTF-8": (with_long_note(b"iTXt", b"Source\0\1\0\0\0"), PICTURE),
    "long profile": (with_long_note(b"iCCP", b"Printer\0\0"), PICTURE),
    "alpha": (saved(see_through("RGBA")), half_white(PICTURE)),
    "grey alpha": (saved(see_through("LA")), half_white(GREY)),
    "palette": (saved(palette_with_a_hole(), "GIF", transparency=255), half_white(PICTURE)),
    "grey": (saved(GREY), GREY),
    "one bit": (saved(GREY.convert("1")), GREY.convert("1")),
    "cmyk": (saved(PICTURE.convert("CMYK"), "JPEG", quality=98), PICTURE),
    "16 bits": (saved(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), GREY),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_reads_as_it_is_shown(name):
    file, shown = FILES[name]
    assert sorted(measure(file, 10**6)) == [60, 90]
    image = decode(file)
    assert (image.mode, image.size) == ("RGB", (90, 60))
    assert np.abs(np.asarray(image, float) - np.asarray(shown.convert("RGB"))).mean() < 2


@pytest.mark.parametrize(
    ("bits", "colour_type", "pixels", "key", "other"),
    [(4, 0, "38", "0003", 0x88), (8, 0, "0308", "0003", 8), (16, 2, "1234" * 3 + "3434" * 3, "1234" * 3, 0x34)],
)
def test_a_pngs_transparent_colour_is_white_at_any_depth(bits, colour_type, pixels, key, other):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 2, 1, bits, colour_type, 0, 0, 0))
    body = chunk(b"tRNS", bytes.fromhex(key)) + chunk(b"IDAT", zlib.compress(bytes.fromhex("00" + pixels)))
    file = saved(PICTURE)
    assert np.asarray(decode(file[:8] + header + body + file[-12:])).tolist() == [[[255] * 3, [other] * 3]]


@pytest.mark.parametrize("file", [b"", b"<svg/>", b"%!PS-Adobe-3.0 EPSF-3.0\n", saved(PICTURE, "TIFF")])
def test_other_formats_are_not_opened(file):
    with pytest.raises(BadImage, match="not a PNG"):
        measure(file, 10**6)


@pytest.mark.parametrize("size", [(2000, 2000), (60_000, 60_000), (10**6, 1), (1, 10**6)])
def test_too_many_pixels_are_refused_from_the_header(size):
    file, header = saved(PICTURE), chunk(b"IHDR", struct.pack(">IIBBBBB", *size, 8, 2, 0, 0, 0))
    with pytest.raises(BadImage, match="pixels"):
        measure(file[:8] + header + file[33:], 10**6)


@pytest.mark.parametrize("name", ["jpeg", "two photos in one"])
def test_a_jpeg_that_repeats_its_scans_is_refused_before_it_is_decoded(name):
    file = FILES[name][0]
    with pytest.raises(BadImage, match="scans"):
        measure(file[:-2] + 100 * file[file.rindex(b"\xff\xda") : -2] + file[-2:], 10**6)


@pytest.mark.parametrize("name", ["png", "jpeg", "webp"])
def test_a_file_that_is_cut_short_is_refused(name):
    file = FILES[name][0]
    with pytest.raises(BadImage):
        decode(file[: len(file) // 2])


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(
    st.sampled_from(sorted(FILES)), st.dictionaries(st.integers(0, 200), st.integers(0, 255), min_size=1, max_size=3)
)
def test_a_damaged_file_decodes_or_is_refused(name, damage):
    file = bytes(damage.get(at, byte) for at, byte in enumerate(FILES[name][0]))
    try:
        measure(file, 10**6)
        outcome = decode(file).mode
    except BadImage:
        outcome = "refused"
    assert outcome in ("RGB", "refused")
