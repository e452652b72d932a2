"""From a checkpoint to a fused decoder: its description, and the trial that checks that against transformers."""

import copy
import re
from dataclasses import dataclass
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from tokenport_server.decoder.description import Attention, Decoder, LayerInputGate, Part, Vector, find, rewrite
from tokenport_server.decoder.families.builder import Unsupported
from tokenport_server.decoder.families.table import WRAPPERS, describe
from tokenport_server.decoder.reader import tensor_names
from tokenport_server.fallback.checkpoint import Checkpoint
from tokenport_server.fallback.filling import empty_model, fill
from tokenport_server.startup.probe import LENGTH, Probe
from tokenport_server.weights.source import ALL, Source, has_head_twice, split_experts

_TRIAL_VOCAB = 512
_TRIAL_WINDOW = 24  # so that the probe's text goes well past it
# What transformers computes for itself, the scales of an FP8 cache, a trainer's value head and a drafting head.
_IDLE_TENSORS = (r"rotary_emb\.inv_freq$", r"\.[qkv]_scale$", r"^(v_head|mtp)\.")


@dataclass(frozen=True)
class Plan:
    source: Source
    whole: Decoder
    trial: Decoder  # one layer of each kind, with a short window, on the first tokens of the vocabulary
    trial_config: Any
    quantized: bool  # in its files


def plan_decoder(checkpoint: Checkpoint, context: int, device: torch.device, dtype: torch.dtype) -> Plan:
    """Raises Unsupported if the checkpoint has anything that the description would leave out."""
    source = dict(checkpoint.source(device, dtype))
    config = checkpoint.config.get_text_config()  # which an adapter's added tokens may just have changed
    if config is not checkpoint.config and checkpoint.config.model_type not in WRAPPERS:
        raise Unsupported(f"the fused decoder has no family for {checkpoint.config.model_type!r}")
    ties = any(getattr(each, "tie_word_embeddings", False) for each in (config, checkpoint.config))
    if ties and has_head_twice(source):
        del source["lm_head.weight"]
    tied = ties and "lm_head.weight" not in source
    whole = describe(config, context, tied=tied)
    if checkpoint.config.model_type in WRAPPERS - {"gemma4"} and (whole.logit_softcap or whole.logit_scale != 1):
        raise Unsupported("its text model scales or caps its logits, which its vision wrapper does not")
    _match_tensors(checkpoint, whole, split_experts(source))

    small = copy.deepcopy(config)
    if getattr(small, "sliding_window", None):
        small.sliding_window = min(small.sliding_window, _TRIAL_WINDOW)
    if (rope := small.rope_parameters).get("rope_type") == "longrope":  # the table that is served, whatever the length
        table = rope["long_factor" if context > rope["original_max_position_embeddings"] else "short_factor"]
        rope |= {"long_factor": table, "short_factor": table}
    quantized = bool(checkpoint.quantization and not checkpoint.quantization.round)
    return Plan(source, whole, _trial(describe(small, LENGTH, tied=tied)), small, quantized)


def reference_probe(plan: Plan, max_positions: int | None, device: torch.device, dtype: torch.dtype) -> Probe:
    """What transformers' own layers make of the trial, in float32 on the CPU."""
    config = copy.deepcopy(plan.trial_config)
    config.vocab_size = config.vocab_size_per_layer_input = plan.trial.vocab
    config.pad_token_id = None
    model = empty_model(config=config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager")
    for index, halves in enumerate(plan.trial.layers):
        if not halves:
            model.model.layers[index] = _Skipped()
    fill(model, plan.source, torch.device("cpu"), dtype, packed=False)
    # On a CPU, sums are as good as float32's, but quantized weights meet 8-bit activations.
    on_cpu = torch.int8 if plan.quantized and dtype != torch.float32 else torch.float32
    return Probe(model, max_positions, arithmetic=on_cpu if device.type == "cpu" else dtype)


class _Skipped(nn.Module):
    def forward(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        return hidden_states


def _match_tensors(checkpoint: Checkpoint, decoder: Decoder, source: Source) -> None:
    wanted = tensor_names(decoder)
    if absent := sorted(wanted - source.keys()):
        raise checkpoint.lacks(absent)
    ignored = (getattr(module, "_keys_to_ignore_on_load_unexpected", None) for module in checkpoint.outline.modules())
    idle = re.compile("|".join([*_IDLE_TENSORS, *(pattern for patterns in ignored for pattern in patterns or ())]))
    for name in sorted(source.keys() - wanted):
        # Some quantizers give every layer a bias of zeros.
        if not idle.search(name) and not (name.endswith(".bias") and not source[name].widen(ALL).any()):
            raise Unsupported(f"it has a tensor {name} that its config has no place for")


def _trial(decoder: Decoder) -> Decoder:
    """Of each kind, the last layer: in a trained model, a fault there moves the logits most."""
    kinds = {_kind(halves): index for index, halves in enumerate(decoder.layers)}
    chosen = {
        *kinds.values(),
        *(each.cache for index in kinds.values() for each in find(Attention, decoder.layers[index])),
    }
    inputs = decoder.layer_inputs
    return replace(
        decoder,
        layers=tuple(halves if index in chosen else () for index, halves in enumerate(decoder.layers)),
        embedding=decoder.embedding.rows(0, _TRIAL_VOCAB),
        head=decoder.head.rows(0, _TRIAL_VOCAB),
        layer_inputs=inputs and replace(inputs, table=inputs.table.rows(0, _TRIAL_VOCAB)),
    )


def _kind(layer: object) -> object:
    """A layer without what tells its place."""
    places: dict[type, dict[str, Any]] = {
        Part: {"module": ""},
        Vector: {"name": ""},
        Attention: {"cache": 0},
        LayerInputGate: {"layer": 0},
    }
    return rewrite(tuple(places), lambda node: replace(node, **places[type(node)]), layer)
