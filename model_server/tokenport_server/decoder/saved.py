"""A decoder's weights straight from their safetensors files, with no transformers model in between."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from safetensors import safe_open

from tokenport_server.decoder.extract import join_layer
from tokenport_server.decoder.weights import DecoderShape, DecoderWeights, LayerWeights
from tokenport_server.files.locating import stored_weights


@dataclass(frozen=True)
class Form:
    """What transformers made of the config: all of `DecoderWeights` that the files do not hold."""

    shape: DecoderShape
    rope_frequencies: list[float]
    rope_scale: float
    tied: bool  # the head is the embedding, even if the files hold both

    @classmethod
    def of(cls, weights: DecoderWeights) -> Self:
        tied = weights.embedding is weights.head
        return cls(weights.shape, weights.rope_frequencies.tolist(), weights.rope_scale, tied)


def read_weights(folder: Path, form: Form, dtype: torch.dtype) -> DecoderWeights:
    """Nothing here checks that the files suit `form`."""
    files = [safe_open(folder / name, "pt") for name in stored_weights(folder)]
    holders = {name: file for file in files for name in file.keys()}  # noqa: SIM118 (it is no dict)

    def read(name: str) -> torch.Tensor:
        return holders[name].get_tensor(name).to(dtype)

    def layer(index: int) -> LayerWeights:
        prefix = f"model.layers.{index}."
        return join_layer({name.removeprefix(prefix): read(name) for name in holders if name.startswith(prefix)})

    embedding = read("model.embed_tokens.weight")
    return DecoderWeights(
        shape=form.shape,
        embedding=embedding,
        layers=map(layer, range(len(form.shape.windows))),
        final_norm=read("model.norm.weight"),
        head=embedding if form.tied or "lm_head.weight" not in holders else read("lm_head.weight"),
        rope_frequencies=torch.tensor(form.rope_frequencies),
        rope_scale=form.rope_scale,
    )
