"""A source of weights: a name gives a tensor or a `Quantized`, whatever kind of file it lies in.

Names are those that transformers gives a text model's tensors in memory. Nothing is read until it is asked for.
"""

import re
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from tokenport_server.files.wrapper_names import text_names
from tokenport_server.kernels.quantized import Quantized

ALL = slice(None)
T = TypeVar("T")


@dataclass(frozen=True)
class Stored:
    """Both functions take a run along the first dimension. Of a stack of experts, they may take one expert's number.

    What they return may be a view of their owner's memory.
    """

    measure: Callable[[], tuple[int, ...]]  # in some formats, the shape is known only by reading
    read: Callable[[Any], Tensor | Quantized]  # a Quantized is always [outputs, inputs]
    # As floats, for the check at load. Where the format has a library, that widens them and not our own reader.
    widen: Callable[[Any], Tensor]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.measure()

    @staticmethod
    def of(tensor: Tensor) -> "Stored":
        held = torch.atleast_1d(tensor.detach())
        return Stored(partial(tuple, held.shape), held.__getitem__, held.__getitem__)


Source = Mapping[str, Stored]

# From the names in published files to those in memory.
_RENAMED = [
    (re.compile(pattern), name)
    for pattern, name in {
        r"^(?=(embed_tokens|layers|norm)\.)": "model.",
        r"block_sparse_moe\.input_linear\.weight$": "block_sparse_moe.experts.gate_up_proj",
        r"block_sparse_moe\.output_linear\.weight$": "block_sparse_moe.experts.down_proj",
        r"block_sparse_moe\.router\.layer\.": "block_sparse_moe.router.",
        r"block_sparse_moe(?=\.gate\.|\.experts\.\d+\.w\d\.)": "mlp",
        r"(?<=\d)\.w1\.": ".gate_proj.",
        r"(?<=\d)\.w3\.": ".up_proj.",
        r"(?<=\d)\.w2\.": ".down_proj.",
    }.items()
]
_STACK = re.compile(r"(.+\.experts)\.(gate_up|down)_proj(_bias)?")
_RANDOM_ROWS = 1024


def renamed(saved: Mapping[str, T]) -> dict[str, T]:
    """The text model's tensors or modules, under their names in memory."""
    source = {}
    for key, name in text_names(saved).items():
        for pattern, replacement in _RENAMED:
            name = pattern.sub(replacement, name)
        source[name] = saved[key]
    return source


def split_experts(source: Source) -> Source:
    """Each stack of experts as a gate, an up and a down projection for each expert, as other checkpoints have them."""
    split = {}
    for name, stored in source.items():
        if not (stack := _STACK.fullmatch(name)):
            split[name] = stored
            continue
        module, kind, bias = stack.groups()
        # Only gpt-oss has biases. It saves [inputs, outputs], with the gate's and the up projection's outputs in turn.
        interleaved = f"{module}.down_proj_bias" in source
        outputs, *inputs = stored.shape[:0:-1] if interleaved else stored.shape[1:]
        halves = (
            (slice(0, None, 2), slice(1, None, 2)) if interleaved else (slice(outputs // 2), slice(outputs // 2, None))
        )
        for part, rows in zip(("gate", "up"), halves, strict=True) if kind == "gate_up" else [(kind, ALL)]:
            shape = (len(range(outputs)[rows]), *inputs)
            for expert in range(stored.shape[0]):
                readers: list[Any] = [
                    partial(_of_expert, f, expert, interleaved, rows) for f in (stored.read, stored.widen)
                ]
                split[f"{module}.{expert}.{part}_proj.{'bias' if bias else 'weight'}"] = Stored(
                    partial(tuple, shape), *readers
                )
    return split


def _of_expert(
    read: Callable[[int], Tensor | Quantized], expert: int, transposed: bool, part: slice, rows: slice
) -> Tensor | Quantized:
    whole = read(expert)
    return (whole.t() if transposed and isinstance(whole, Tensor) else whole)[part][rows]


def has_head_twice(source: Source) -> bool:
    """transformers unties a head that was saved with other weights than the embedding's, whatever the config says."""
    head, table = source.get("lm_head.weight"), source.get("model.embed_tokens.weight")
    if not (head and table and head.shape == table.shape):
        return False
    runs = (slice(start, start + 4096) for start in range(0, head.shape[0], 4096))
    return all(torch.equal(head.widen(rows), table.widen(rows)) for rows in runs)


def held_source(tensors: Mapping[str, Tensor]) -> Source:
    """Of a model that is in memory, from its `state_dict`."""
    return renamed({name: Stored.of(each) for name, each in tensors.items()})


def random_source(shapes: Mapping[str, Tensor], device: torch.device, dtype: torch.dtype) -> Source:
    """From the `state_dict` of a model on the meta device. Every rank draws the same numbers."""
    draws = {name: partial(_draw, name, each.shape, device=device, dtype=dtype) for name, each in shapes.items()}
    return renamed({name: Stored(partial(tuple, shapes[name].shape), draw, draw) for name, draw in draws.items()})


def _draw(name: str, shape: torch.Size, rows: slice | int, device: torch.device, dtype: torch.dtype) -> Tensor:
    if isinstance(rows, int):
        return _draw(f"{name}.{rows}", shape[1:], ALL, device, dtype)
    if len(shape) == 1 or "bias" in name:
        return torch.full(shape, float("bias" not in name), device=device, dtype=dtype)[rows]
    if len(shape) == 3 and shape[1] == 1:  # a convolution's
        return _draw(name, torch.Size([shape[0], shape[2]]), rows, device, dtype)[:, None]
    wanted = range(shape[0])[rows]
    if len(shape) > 2:
        return torch.stack([_draw(name, shape, index, device, dtype) for index in wanted])
    # Each run of rows has its own seed, so that a few rows cost no more than their run.
    first = wanted.start - wanted.start % _RANDOM_ROWS
    values = torch.empty(
        min(wanted.stop + -wanted.stop % _RANDOM_ROWS, shape[0]) - first, shape[1], device=device, dtype=dtype
    )
    for index, run in enumerate(values.split(_RANDOM_ROWS), first // _RANDOM_ROWS):
        run.uniform_(-0.035, 0.035, generator=torch.Generator(device).manual_seed(zlib.crc32(name.encode(), index)))
    return values[wanted.start - first : wanted.stop - first]
