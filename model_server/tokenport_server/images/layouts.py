"""How each family writes an image in a prompt, worked out from the image's size alone.

transformers' processors decide this, but they import torch and need the pixels. A request is measured and accepted by
a process that has no torch, so their arithmetic is restated here. The tests hold the two together.
"""

import logging
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from tokenport_server.errors import StartupError, one_line
from tokenport_server.files.locating import read_settings, stored_weights

_log = logging.getLogger(__name__)

Settings = dict[str, Any]
# The modules between the pixels and the text model, in any family.
TOWER = re.compile(r"(model\.)?(vision_model|vision_tower|visual|connector|multi_modal_projector|embed_vision)\b")
_QUANTIZED = re.compile(r"\.(qweight|weight_packed|weight_scale|weight_scale_inv|absmax|SCB)$")


class Grid(NamedTuple):
    """Of an image's tiles or tokens. A model cannot take an image whose grid is empty."""

    rows: int
    columns: int


class Run(NamedTuple):
    """Neighbouring tokens whose embeddings come from the tower."""

    length: int


Markup = list[str | int | Run]  # an int is a token


class Layout(ABC):
    """Made from a checkpoint's config, its processor's settings, and its image processor's."""

    processor: str  # the class in transformers
    token: int  # of which a run is made
    longest_span = 0  # the longest run, if a run's tokens see each other both ways
    has_grid_positions = False  # a token's rope positions are its row and its column in the image
    around: tuple[Markup, Markup] = ([], [])  # what a template writes before and after the placeholder

    def __init__(self, settings: Settings) -> None:
        self.settings = settings | {"do_resize": True}  # of the image processor

    @property
    def placeholder(self) -> int:
        """What a chat template writes for an image."""
        return self.token

    @property
    def filler(self) -> int:
        """The token that a run stands for, wherever the model reads more of a token than its embedding."""
        return self.token

    @abstractmethod
    def grid(self, width: int, height: int) -> Grid: ...

    @abstractmethod
    def markup(self, grid: Grid) -> Markup:
        """What takes the placeholder's place."""

    def runs(self, grid: Grid) -> list[int]:
        return [piece.length for piece in self.markup(grid) if isinstance(piece, Run)]


class _Idefics3(Layout):
    """Square tiles, row by row, and then the whole image as one more."""

    processor = "Idefics3ImageProcessorPil"

    def __init__(self, config: Settings, processor: Settings, settings: Settings) -> None:
        super().__init__(settings | {"do_pad": False})  # all tiles have one size
        self.token, self._run = config["image_token_id"], Run(processor.get("image_seq_len", 169))
        self._longest, self._tile = settings["size"]["longest_edge"], settings["max_image_size"]["longest_edge"]

    def grid(self, width: int, height: int) -> Grid:
        if not self.settings.get("do_image_splitting", True):
            return Grid(1, 1)

        def shorter_side(longer: int) -> int:
            return int(longer / (width / height) if is_wide else longer * (width / height))

        is_wide, longer = width >= height, self._longest
        shorter = max(shorter_side(longer) + shorter_side(longer) % 2, 1)
        width, height = (longer, shorter) if is_wide else (shorter, longer)
        along = math.ceil(longer / self._tile)
        across = math.ceil(shorter_side(along * self._tile) / self._tile)
        return Grid(across, along) if is_wide else Grid(along, across)

    def markup(self, grid: Grid) -> Markup:
        edge = "<fake_token_around_image>"
        tiles: Markup = []
        for row in range(grid.rows if grid != (1, 1) else 0):
            for column in range(grid.columns):
                tiles += f"{edge}<row_{row + 1}_col_{column + 1}>", self._run
            tiles.append("\n\n" if row + 1 == grid.rows else "\n")
        return [*tiles, f"{edge}<global-img>", self._run, edge]


class _SmolVlm(_Idefics3):
    processor = "SmolVLMImageProcessorPil"


class _Gemma3(Layout):
    """A square, whatever the image's shape."""

    processor = "Gemma3ImageProcessorPil"

    def __init__(self, config: Settings, processor: Settings, settings: Settings) -> None:
        super().__init__(settings | {"do_pan_and_scan": False})
        self.token, self._open, self._close = (config[f"{name}_token_index"] for name in ("image", "boi", "eoi"))
        self.longest_span = config.get("mm_tokens_per_image", 256)

    @property
    def placeholder(self) -> int:
        return self._open

    def grid(self, width: int, height: int) -> Grid:
        return Grid(1, 1)

    def markup(self, grid: Grid) -> Markup:
        return ["\n\n", self._open, Run(self.longest_span), self._close, "\n\n"]


class _Gemma4(Layout):
    """The image's own shape, scaled to a budget of tokens."""

    processor = "Gemma4ImageProcessorPil"

    def __init__(self, config: Settings, processor: Settings, settings: Settings) -> None:
        super().__init__(settings)
        self.token, self._open, self._close = (config[f"{name}_token_id"] for name in ("image", "boi", "eoi"))
        self._most, self._pad = settings.get("max_soft_tokens", 280), config["text_config"].get("pad_token_id", 0)
        self._side = settings.get("patch_size", 16) * settings.get("pooling_kernel_size", 3)
        self.longest_span = self._most if config["text_config"].get("use_bidirectional_attention") == "vision" else 0

    @property
    def filler(self) -> int:
        return self._pad

    def grid(self, width: int, height: int) -> Grid:
        scale = math.sqrt(self._most * self._side**2 / (width * height))
        rows, columns = (math.floor(scale * size / self._side) for size in (height, width))
        if not rows:
            return Grid(1, min(width // height, self._most))
        return Grid(rows, columns) if columns else Grid(min(height // width, self._most), 1)

    def markup(self, grid: Grid) -> Markup:
        return [self._open, Run(grid.rows * grid.columns), self._close]


class _Mistral3(Layout):
    """A run for each row of the image."""

    processor = "PixtralImageProcessorPil"

    def __init__(self, config: Settings, processor: Settings, settings: Settings) -> None:
        self._side = config["vision_config"]["patch_size"] * config.get("spatial_merge_size", 2)
        super().__init__(settings | {"patch_size": {"height": self._side, "width": self._side}})
        self.token, self._longest = config["image_token_index"], settings["size"]["longest_edge"]
        self._break = processor.get("image_break_token", "[IMG_BREAK]")
        self._end = processor.get("image_end_token", "[IMG_END]")

    def grid(self, width: int, height: int) -> Grid:
        excess = max(height / self._longest, width / self._longest, 1)
        return Grid(*(math.ceil(math.floor(size / excess) / self._side) for size in (height, width)))

    def markup(self, grid: Grid) -> Markup:
        rows: Markup = [Run(grid.columns), self._break] * grid.rows
        return [*rows[:-1], self._end]


class _Qwen(Layout):
    """The image's own size, within bounds on its pixels."""

    processor = "Qwen2VLImageProcessorPil"
    has_grid_positions = True
    _MOST_ASPECT = 200

    def __init__(self, config: Settings, processor: Settings, settings: Settings) -> None:
        super().__init__(settings)
        self.token = config["image_token_id"]
        self.around = [config["vision_start_token_id"]], [config["vision_end_token_id"]]
        self._side = settings["patch_size"] * settings["merge_size"]
        self._fewest = settings.get("min_pixels") or settings["size"]["shortest_edge"]
        self._most = settings.get("max_pixels") or settings["size"]["longest_edge"]

    def grid(self, width: int, height: int) -> Grid:
        sizes, side = (height, width), self._side
        if max(sizes) / min(sizes) > self._MOST_ASPECT:
            return Grid(0, 0)
        nearest = Grid(*(round(size / side) for size in sizes))
        if (pixels := nearest.rows * nearest.columns * side**2) > self._most:
            excess = math.sqrt(width * height / self._most)
            return Grid(*(max(math.floor(size / excess / side), 1) for size in sizes))
        if pixels < self._fewest:
            growth = math.sqrt(self._fewest / (width * height))
            return Grid(*(math.ceil(size * growth / side) for size in sizes))
        return nearest

    def markup(self, grid: Grid) -> Markup:
        return [Run(grid.rows * grid.columns)]


# By the `model_type` of the whole model.
LAYOUTS: dict[str, Any] = {
    "gemma3": _Gemma3,
    "gemma4": _Gemma4,
    "idefics3": _Idefics3,
    "mistral3": _Mistral3,
    "qwen3_5": _Qwen,
    "qwen3_5_moe": _Qwen,
    "qwen3_vl": _Qwen,
    "smolvlm": _SmolVlm,
}


def read_layout(folder: Path) -> Layout | None:
    """None unless the checkpoint has all that images need. Many fine-tunes lack the tower or the processor."""
    config = read_settings(folder / "config.json")
    if config.get("model_type") not in LAYOUTS:
        return None
    try:
        processor = read_settings(folder / "processor_config.json")
        settings = processor.get("image_processor") or read_settings(folder / "preprocessor_config.json")
        tower = tower_tensors(folder / name for name in stored_weights(folder))
        if any(map(_QUANTIZED.search, tower)):
            _log.warning("This model takes no images, since its vision tower was saved quantized.")
        elif settings and tower:
            return LAYOUTS[config["model_type"]](config, processor, settings)
    except (KeyError, TypeError, StartupError, OSError, SafetensorError) as error:
        _log.warning("This model takes no images, since its processor's settings cannot be used: %s", one_line(error))
    return None


def tower_tensors(files: Iterable[Path]) -> list[str]:
    """Their names, in a model's files or an adapter's. A pickle, which only torch can read, is taken to have some."""
    names: list[str] = []
    for file in files:
        if file.suffix != ".safetensors":
            return [file.name]
        with safe_open(file, "np") as saved:
            names += (name.removeprefix("base_model.model.") for name in saved.keys())  # noqa: SIM118
    return list(filter(TOWER.match, names))
