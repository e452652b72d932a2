"""The architectures with Llama's modules, whose files are read here and not by transformers."""

from typing import Any

import numpy as np
import torch
from gguf import MODEL_ARCH, get_tensor_name_map
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import AutoConfig, PreTrainedConfig

from tokenport_server.fallback.quantized.embedding import QuantizedEmbedding
from tokenport_server.fallback.quantized.linear import QuantizedLinear
from tokenport_server.files.gguf import GgufFile, StoredTensor
from tokenport_server.kernels.quantized import Quantized
from tokenport_server.weights.gguf.blocks import has_codes, read_codes, read_floats

ARCHITECTURES = {"llama": MODEL_ARCH.LLAMA, "qwen2": MODEL_ARCH.QWEN2, "qwen3": MODEL_ARCH.QWEN3}  # Mistral is "llama"
_ROPE_DIVISORS = "rope_freqs.weight"  # Llama 3's scaling, as a divisor for each frequency
# Layers that the fused decoder joins are packed all or none.
_JOINED = (("attn_q", "attn_k", "attn_v"), ("ffn_gate", "ffn_up"))


def read_config(file: GgufFile) -> PreTrainedConfig:
    """Raises ValueError for a model that these modules cannot hold."""
    name = file.architecture
    own = {key.removeprefix(f"{name}."): value for key, value in file.metadata.items()}

    def required(key: str) -> Any:
        return file.require(f"{name}.{key}")

    hidden, heads = required("embedding_length"), required("attention.head_count")
    head_dim = own.get("attention.key_length", hidden // heads)
    if own.get("expert_count") or own.get("rope.dimension_count", head_dim) != head_dim:
        raise ValueError("it has experts or a partial rope")
    return AutoConfig.for_model(
        name,
        vocab_size=len(file.require("tokenizer.ggml.tokens")),
        hidden_size=hidden,
        intermediate_size=required("feed_forward_length"),
        num_hidden_layers=required("block_count"),
        num_attention_heads=heads,
        num_key_value_heads=own.get("attention.head_count_kv", heads),
        head_dim=head_dim,
        max_position_embeddings=required("context_length"),
        rms_norm_eps=required("attention.layer_norm_rms_epsilon"),
        rope_parameters=_rope(own),
        attention_bias="blk.0.attn_output.bias" in file.tensors,
        mlp_bias="blk.0.ffn_up.bias" in file.tensors,
        tie_word_embeddings="output.weight" not in file.tensors,
    )


def _rope(own: dict[str, Any]) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": own.get("rope.freq_base", 10000.0)}
    kind, factor = own.get("rope.scaling.type", "linear"), own.get("rope.scaling.factor", own.get("rope.scale_linear"))
    if kind == "none" or not factor:
        return rope
    if kind == "linear":
        return rope | {"rope_type": kind, "factor": factor}
    if kind != "yarn" or any(key.startswith(("rope.scaling.yarn_", "rope.scaling.attn_")) for key in own):
        raise ValueError(f"it has a {kind} rope with settings that are not read")
    original = own.get("rope.scaling.original_context_length", own["context_length"])
    return rope | {"rope_type": kind, "factor": factor, "original_max_position_embeddings": original}


def match_tensors(file: GgufFile, outline: Any) -> dict[str, str]:
    """The tensor for each of the model's parameters. Raises ValueError unless the two agree in all."""
    table = get_tensor_name_map(ARCHITECTURES[file.architecture], outline.config.num_hidden_layers)
    names = {}
    for name, parameter in outline.named_parameters():
        stored = names[name] = table.get_name(name, try_suffixes=(".weight", ".bias")) or name
        if stored not in file.tensors or file.tensors[stored].shape != parameter.shape:
            raise ValueError(f"it lacks a tensor {stored} of the shape {list(parameter.shape)}")
    if unused := sorted(file.tensors.keys() - {*names.values(), _ROPE_DIVISORS}):
        raise ValueError(f"it has tensors that this architecture has no place for, such as {unused[0]}")
    return names


def packed_with(file: GgufFile, name: str) -> list[StoredTensor]:
    """A tensor and those that it is joined to, if they stay packed."""
    words = name.split(".")
    group = next((group for group in _JOINED if words[-2] in group), [words[-2]])
    parts = [file.tensors[".".join([*words[:-2], part, words[-1]])] for part in group]
    return parts if all(len(part.shape) == 2 and has_codes(part) for part in parts) else []


def fill(model: Any, file: GgufFile, device: torch.device, dtype: torch.dtype) -> None:
    """Give a model on the meta device its weights, one tensor at a time."""
    config, body = model.config, model.model
    # Biases come first, since a packed layer takes over that of the layer that it replaces.
    for name, stored in sorted(match_tensors(file, model).items(), key=lambda item: item[0].endswith("weight")):
        owner, _, attribute = name.rpartition(".")
        module, tensor = model.get_submodule(owner), file.tensors[stored]
        rows = _in_our_order(tensor, stored, config)
        if packed_with(file, stored):
            model.set_submodule(owner, _packed(module, read_codes(rows, tensor.type), dtype).to(device))
        else:
            setattr(module, attribute, nn.Parameter(read_floats(rows, tensor.type).to(device, dtype), False))
    if config.tie_word_embeddings and isinstance(body.embed_tokens, QuantizedEmbedding):
        model.lm_head = body.embed_tokens.table
    elif config.tie_word_embeddings:
        model.lm_head.weight = body.embed_tokens.weight
    body.rotary_emb = type(body.rotary_emb)(config)
    if divisors := file.tensors.get(_ROPE_DIVISORS):
        body.rotary_emb.inv_freq /= read_floats(divisors.read(), divisors.type)
    body.rotary_emb.to(device)


def _packed(module: nn.Module, weight: Quantized, dtype: torch.dtype) -> nn.Module:
    bias: Tensor | None = getattr(module, "bias", None)
    return QuantizedEmbedding(weight, dtype) if isinstance(module, nn.Embedding) else QuantizedLinear(weight, bias)


def _in_our_order(tensor: StoredTensor, name: str, config: PreTrainedConfig) -> NDArray[np.uint8]:
    """llama.cpp rotates neighbouring outputs of Llama's heads, where transformers rotates the two halves."""
    rows = tensor.read()
    if config.model_type != "llama" or not (".attn_q." in name or ".attn_k." in name):
        return rows
    pairs = rows.reshape(tensor.shape[0] // config.head_dim, config.head_dim // 2, 2, -1)
    return pairs.swapaxes(1, 2).reshape(rows.shape)
