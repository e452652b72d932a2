"""A transformers model whose weights come from a source of ours, where transformers cannot read the files itself."""

from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, PreTrainedModel

from tokenport_server.fallback.quantized.embedding import QuantizedEmbedding
from tokenport_server.fallback.quantized.linear import QuantizedLinear
from tokenport_server.kernels.quantized import Quantized
from tokenport_server.weights.source import ALL, Source


def empty_model(**settings: Any) -> PreTrainedModel:
    """With its buffers, such as the rope's, and with no weights. `settings` are those of `from_config`."""
    with init_empty_weights(include_buffers=False):
        if settings["config"].model_type == "qwen3_vl_text":
            return _qwen3_vl_text(**settings).eval()
        return AutoModelForCausalLM.from_config(**settings).eval()


def _qwen3_vl_text(config: Any, **settings: Any) -> PreTrainedModel:
    """transformers puts a head on this text model only together with a tower, so it borrows Qwen3's."""
    sizes = {"vocab_size": config.vocab_size, "hidden_size": config.hidden_size, "num_hidden_layers": 0}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3", **sizes), **settings)
    model.model = AutoModel.from_config(config, **settings)
    return model


def fill(model: PreTrainedModel, source: Source, device: torch.device, dtype: torch.dtype, *, packed: bool) -> None:
    """With `packed`, quantized linear layers and embeddings stay so. A table with fewer rows takes the first."""
    tied = "lm_head.weight" not in source
    # Biases come first, since a packed layer takes over that of the layer that it replaces.
    for name, empty in sorted(model.state_dict().items(), key=lambda item: item[0].endswith("weight")):
        if tied and name == "lm_head.weight":
            continue
        owner, _, attribute = name.rpartition(".")
        module = model.get_submodule(owner)
        if name not in source:
            weight: Tensor | Quantized = _stack(module, owner, attribute, empty.shape, source, dtype)
        elif packed and type(module) in (nn.Linear, nn.Embedding):
            weight = source[name].read(ALL)
        else:
            weight = source[name].widen(slice(len(empty)))
        if isinstance(weight, Tensor):
            kept = torch.float32 if empty.ndim == 1 and not packed else dtype
            setattr(module, attribute, nn.Parameter(weight.to(device, kept, copy=packed), requires_grad=False))
        elif isinstance(module, nn.Embedding):
            model.set_submodule(owner, QuantizedEmbedding(weight, dtype))
        else:
            model.set_submodule(owner, QuantizedLinear(weight, module.bias))
    if tied and isinstance(embedding := model.get_input_embeddings(), QuantizedEmbedding):
        model.lm_head = embedding.table
    elif tied:
        model.lm_head.weight = embedding.weight
    model.to(device)


def _stack(experts: Any, owner: str, name: str, shape: torch.Size, source: Source, dtype: torch.dtype) -> Tensor:
    """transformers holds a layer's experts in one tensor, and marks how it is laid out."""
    kind, _, bias = name.partition("_proj")
    stack = torch.empty(shape, dtype=dtype)
    for expert, target in enumerate(stack):
        names = (f"{owner}.{expert}.{part}_proj.{'bias' if bias else 'weight'}" for part in kind.split("_"))
        parts = [source[name].widen(ALL) for name in names]
        joined = torch.stack(parts, dim=0 if experts.is_concatenated else 1).flatten(0, 1)
        target.copy_(joined.t() if experts.is_transposed else joined)
    return stack
