"""A GGUF file's tensors, with what llama.cpp's converter did to them undone."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from gguf import MODEL_ARCH_NAMES, get_tensor_name_map
from numpy.typing import NDArray
from torch import Tensor

from tokenport_server.files.gguf import GgufFile, StoredTensor
from tokenport_server.kernels.quantized import Quantized
from tokenport_server.weights.gguf import delta_net
from tokenport_server.weights.gguf.blocks import has_codes, read_codes, read_floats
from tokenport_server.weights.gguf.config import ROPE_DIVISORS
from tokenport_server.weights.source import Source, Stored

# In these, the rope turns neighbouring outputs of a head, where transformers turns its two halves.
_PAIRED_ROPE = {"llama", "mistral3", "granite", "granitemoe", "smollm3"}
_NORMS_PLUS_ONE = {"gemma2", "gemma3", "qwen35", "qwen35moe", "qwen3next"}
# The ends of names that the `gguf` package's table lacks, or has without the file's suffix.
_NAMES = {
    "block_sparse_moe.router.weight": "ffn_gate_inp.weight",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "self_attn.sinks": "attn_sinks.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "layer_scalar": "layer_output_scale.weight",
}
_IN_LAYER = re.compile(r"model\.layers\.(\d+)\.(.+)")
_STACK = re.compile(r"(model\.layers\.(\d+)\..*experts)\.(gate_up|down)_proj(_bias)?")
_BORROWED = re.compile(r"blk\.\d+\.attn_[kv](_norm)?\.weight")


def gguf_source(file: GgufFile, outline: Any) -> Source:
    """`outline` is the transformers model, with no weights. Raises ValueError unless the file has just its tensors."""
    layers = outline.config.num_hidden_layers
    architecture = next(key for key, name in MODEL_ARCH_NAMES.items() if name == file.architecture)
    table, used = get_tensor_name_map(architecture, layers), set(ROPE_DIVISORS[:1])
    source: dict[str, Stored] = {}
    tensors = delta_net.split_merged(file.tensors, outline.config)

    def take(name: str, shape: Sequence[int] | None = None) -> StoredTensor:
        """A file may leave out dimensions of size 1."""
        if name not in tensors:
            raise ValueError(f"it lacks a tensor {name}")
        used.add(name)
        if shape and [size for size in tensors[name].shape if size != 1] != [size for size in shape if size != 1]:
            raise ValueError(f"it lacks a tensor {name} of the shape {list(shape)}")
        return replace(tensors[name], shape=tuple(shape)) if shape else tensors[name]

    for name, wanted in outline.state_dict().items():
        if stack := _STACK.fullmatch(name):
            module, layer, kind, bias = stack.groups()
            last = "bias" if bias else "weight"
            joined = f"blk.{layer}.ffn_{kind}_exps.{last}" in file.tensors
            for half, part in enumerate(parts := kind.split("_")):
                tensor = take(f"blk.{layer}.ffn_{kind if joined else part}_exps.{last}")
                pieces = _pieces(tensor, len(parts) if joined else 1)[
                    half if joined else 0 :: len(parts) if joined else 1
                ]
                source |= {f"{module}.{expert}.{part}_proj.{last}": _stored(each) for expert, each in enumerate(pieces)}
        elif ".linear_attn." in name:
            source[name] = delta_net.restored(
                name, wanted.shape, outline.config, tensors, lambda *which: _stored(take(*which))
            )
        elif name != "lm_head.weight" or "output.weight" in file.tensors:
            inner = _IN_LAYER.fullmatch(name)
            own = inner and inner[2] in _NAMES and f"blk.{inner[1]}.{_NAMES[inner[2]]}"
            tensor = take(key := own or table.get_name(name, try_suffixes=(".weight", ".bias")) or name, wanted.shape)
            paired = file.architecture in _PAIRED_ROPE and (".attn_q." in key or ".attn_k." in key)
            shift = -1.0 if file.architecture in _NORMS_PLUS_ONE and key.endswith("norm.weight") else 0.0
            source[name] = _stored(tensor, outline.config.head_dim if paired else 0, shift)
    if unused := sorted(name for name in tensors.keys() - used if not _is_idle(file, name, layers)):
        raise ValueError(f"it has tensors that this architecture has no place for, such as {unused[0]}")
    return source


def _is_idle(file: GgufFile, name: str, layers: int) -> bool:
    """Longrope's tables are in the config, later layers only draft tokens, and a borrower needs no keys."""
    if name in ROPE_DIVISORS:
        return ROPE_DIVISORS[1] in file.tensors and ROPE_DIVISORS[2] in file.tensors
    layer = int(name.split(".")[1]) if name.startswith("blk.") else -1
    borrowers = file.metadata.get(f"{file.architecture}.attention.shared_kv_layers", 0)
    drafters = file.metadata.get(f"{file.architecture}.nextn_predict_layers", 0)
    return layers <= layer < layers + drafters or (layer >= layers - borrowers and bool(_BORROWED.fullmatch(name)))


def _pieces(stack: StoredTensor, parts: int) -> list[StoredTensor]:
    """Each expert's rows, cut into equal parts."""
    experts, rows, *inputs = stack.shape
    piece = replace(stack, shape=(rows // parts, *inputs))
    return [replace(piece, start=stack.start + index * piece.nbytes) for index in range(experts * parts)]


def _stored(tensor: StoredTensor, paired_dim: int = 0, shift: float = 0.0) -> Stored:
    def widen(rows: slice) -> Tensor:
        values = read_floats(_bytes(tensor, paired_dim, rows), tensor.type)
        values = values if len(tensor.shape) > 1 else values.flatten()
        return values.float() + shift if shift else values

    def read(rows: slice) -> Tensor | Quantized:
        return read_codes(_bytes(tensor, paired_dim, rows), tensor.type)

    return Stored(partial(tuple, tensor.shape), read if has_codes(tensor) and len(tensor.shape) == 2 else widen, widen)


def _bytes(tensor: StoredTensor, paired_dim: int, rows: slice) -> NDArray[np.uint8]:
    count = tensor.shape[0]
    if paired_dim or len(tensor.shape) == 1:
        whole = tensor.read().reshape(count, -1)
        if paired_dim:
            whole = whole.reshape(count // paired_dim, paired_dim // 2, 2, -1).swapaxes(1, 2).reshape(count, -1)
        return whole[rows]
    wanted = range(count)[rows]
    start = tensor.start + wanted.start * (tensor.nbytes // count)
    return replace(tensor, start=start, shape=(len(wanted), *tensor.shape[1:])).read()
