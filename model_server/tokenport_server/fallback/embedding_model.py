"""An embedding or reranking model: a transformers model, and what its recipe does with the output."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from tokenport_server.engine.encoding import Input
from tokenport_server.errors import StartupError
from tokenport_server.fallback.faster_layers import speed_up
from tokenport_server.fallback.own_memory import copy_mapped_weights
from tokenport_server.fallback.pooling import activation, load_layer, pool
from tokenport_server.files.locating import read_settings
from tokenport_server.files.recipe import Recipe
from tokenport_server.hardware import choose_dtype
from tokenport_server.options import EngineOptions


class Encoder:
    def __init__(self, options: EngineOptions, recipe: Recipe, device: torch.device, threads: int) -> None:
        self._recipe = recipe
        self._device = device
        self._layers = [load_layer(layer, Path(options.path), device) for layer in recipe.layers]
        if recipe.activation:
            self._layers.append(activation(recipe.activation))
        self.model = _load(options, device, with_head=not recipe.poolings)
        self.fused = speed_up(self.model, threads)
        if self.fused and recipe.poolings:
            self.model.pooler = None  # only a head reads it
        copy_mapped_weights(self.model)
        self._config = self.model.config.get_text_config()
        self._pad: int | None = getattr(self._config, "pad_token_id", None)
        self._takes_types = recipe.token_types and getattr(self._config, "type_vocab_size", 0) > 1

    @property
    def can_pad(self) -> bool:
        """A decoder's head finds an input's end by the padding token, which some configs lack."""
        return bool(self._recipe.poolings) or self._pad is not None

    @property
    def max_positions(self) -> int | None:
        limit = getattr(self._config, "max_position_embeddings", None) or 0
        table = getattr(getattr(self.model.base_model, "embeddings", None), "position_embeddings", None)
        if (padding := getattr(table, "padding_idx", None)) is not None:  # RoBERTa counts on from this row
            limit -= padding + 1
        return limit if limit > 0 else None

    @torch.inference_mode()
    def __call__(self, inputs: list[Input]) -> Tensor:
        """[inputs, values] in float32. Padding goes on the right, where it moves no token's position."""
        width = max(len(each.tokens) for each in inputs)

        def padded(rows: list[list[int]], filler: int) -> Tensor:
            return torch.tensor([row + [filler] * (width - len(row)) for row in rows], device=self._device)

        spans = torch.tensor([[each.pooled_from, len(each.tokens)] for each in inputs], device=self._device)
        places = torch.arange(width, device=self._device)
        real, past_prompt = places < spans[:, 1:], places >= spans[:, :1]
        arguments: dict[str, Any] = {"input_ids": padded([each.tokens for each in inputs], max(self._pad or 0, 0))}
        if self._takes_types:
            arguments["token_type_ids"] = padded([each.types for each in inputs], 0)
        arguments |= (
            {"real": real, "first_only": not self._recipe.poolings} if self.fused else {"attention_mask": real.long()}
        )
        values = self.model(**arguments)[0].float()  # a head's logits, or the last states
        if self._recipe.poolings:
            values = torch.cat([pool(name, values, real & past_prompt) for name in self._recipe.poolings], 1)
        for layer in self._layers:
            values = layer(values)
        return values[:, : self._recipe.dimensions]


def _load(options: EngineOptions, device: torch.device, *, with_head: bool) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = _read_config(options)
    config.use_cache = False
    if with_head:
        loader = transformers.AutoModelForSequenceClassification
    elif type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING and config.model_type.endswith("t5"):
        loader = transformers.AutoModelForTextEncoding  # leaves out the decoder
    else:
        loader = transformers.AutoModel
    settings = {"config": config, "trust_remote_code": options.trust_remote_code}
    if getattr(config, "attn_logit_softcapping", None):  # fused attention would leave the cap out
        settings["attn_implementation"] = "eager"
    with torch.device("meta"):
        saved, parameters = config.dtype, loader.from_config(**settings).num_parameters()
    saved = saved if saved in (torch.bfloat16, torch.float16) else torch.float32
    model, report = loader.from_pretrained(
        options.path,
        dtype=choose_dtype(options.dtype, device, saved, parameters, fused=False),
        device_map=None if device.type == "cpu" else device,
        output_loading_info=True,
        use_kernels=False,
        **settings,
    )
    # Only a head reads BERT's own pooler, so embedders are often saved without it.
    if absent := sorted(name for name in report["missing_keys"] if with_head or not name.startswith("pooler.")):
        raise StartupError(f"{options.path} lacks {len(absent)} of its model's weights, such as {absent[0]}.")
    return model


def _read_config(options: EngineOptions) -> Any:
    fields = read_settings(Path(options.path, "config.json"))
    kind = fields.get("model_type")
    if options.trust_remote_code and "auto_map" in fields:
        return transformers.AutoConfig.from_pretrained(options.path, trust_remote_code=True)
    # Such code often makes a known decoder attend both ways. Without it the vectors would be wrong, with no sign.
    if {"AutoModel", "AutoModelForSequenceClassification"} & set(fields.get("auto_map", ())):
        raise StartupError(f"{options.path} encodes with code of its own. If you trust it, give --trust-remote-code.")
    if kind not in transformers.CONFIG_MAPPING:
        raise StartupError(f"transformers {transformers.__version__} has no architecture {kind!r}. Try a newer one.")
    return transformers.CONFIG_MAPPING[kind].from_dict(fields)
