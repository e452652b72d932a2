"""Pictures that the tests draw, and their files."""

import base64
import random
from io import BytesIO

from PIL import Image, ImageDraw


def drawn(width=90, height=60, seed=0):
    """Blobs of colour, so that no two parts are alike."""
    rng, image = random.Random(seed), Image.new("RGB", (width, height), "white")
    for _ in range(60):
        x, y, colour = rng.randrange(width), rng.randrange(height), tuple(rng.choices(range(256), k=3))
        ImageDraw.Draw(image).ellipse((x - width / 7, y - height / 7, x + width / 7, y + height / 7), colour)
    return image


def saved(image, kind="PNG", **options):
    file = BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(file):
    return "data:image/png;base64," + base64.b64encode(file).decode()
