"""transformers leaves a CPU's weights in their mapped files, where a copy over a file would change or remove them."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn


def copy_mapped_weights(model: nn.Module) -> None:
    """One tensor at a time. Those that were converted as they were read are the model's own already."""
    for module in model.modules():
        for tensor in _held_by(module):
            # torch can resize only what it has allocated. Memory that a model's owner shares on purpose stays shared.
            if tensor.device.type == "cpu" and not (tensor.untyped_storage().resizable() or tensor.is_shared()):
                tensor.data = tensor.data.clone()


def _held_by(module: Any) -> Iterator[Tensor]:
    for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
        yield tensor
        # bitsandbytes keeps a weight's scales beside it, and may have scales for those.
        state = getattr(tensor, "quant_state", None)
        for holder in tensor, state, getattr(state, "state2", None):
            yield from (value for value in getattr(holder, "__dict__", {}).values() if isinstance(value, Tensor))
    # With a device map, accelerate keeps the weights that no GPU has room for.
    if (offloaded := getattr(getattr(module, "_hf_hook", None), "weights_map", None)) is not None:
        yield from (offloaded[name] for name, weight in module.named_parameters(recurse=False) if weight.is_meta)
