"""transformers' image processor and vision tower, without the text model around them."""

import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor

from tokenport_server.files.locating import read_settings
from tokenport_server.hardware import has_fast_bfloat16
from tokenport_server.images.cpu_tuning import tune
from tokenport_server.images.decoding import decode
from tokenport_server.images.layouts import TOWER, Layout
from tokenport_server.weights.saved import saved_tensors
from tokenport_server.weights.source import ALL

# What a tensor's name has or lacks with the version of transformers that saved it.
_OPTIONAL = re.compile(r"^model\.|(?<=vision_tower\.)vision_model\.")


class ImageEncoder:
    def __init__(self, folder: Path, layout: Layout, device: torch.device, dtype: torch.dtype) -> None:
        """`dtype` is the text model's."""
        transformers.logging.set_verbosity_error()
        if device.type == "cpu":
            dtype = torch.bfloat16 if dtype != torch.float32 and has_fast_bfloat16() else torch.float32
        self._device, self._dtype = device, dtype
        self._processor = getattr(transformers, layout.processor).from_dict(layout.settings)
        self._model = _load_tower(folder, device, dtype)
        if device.type == "cpu" and dtype == torch.bfloat16:
            tune(self._model)
        self._pause: Callable[[], None] = lambda: None
        for module in self._model.modules():
            if hasattr(module, "in_features"):
                module.register_forward_pre_hook(lambda *_: self._pause())

    @torch.inference_mode()
    def encode(self, data: bytes, pause: Callable[[], None]) -> Tensor:
        """[1 + features, tokens, hidden] on the host, as in `ImageRows`. `pause` is called before each product."""
        self._pause = pause
        pieces = []
        for inputs in _calls(self._processor([decode(data)], return_tensors="pt")):
            inputs = {name: value.to(self._device) for name, value in inputs.items()}
            inputs["pixel_values"] = inputs["pixel_values"].to(self._dtype)
            made = self._model.get_image_features(**inputs, return_dict=True)
            layers = [made.pooler_output, *(getattr(made, "deepstack_features", None) or ())]
            pieces.append(torch.stack([by_image[0] for by_image in layers]).cpu())
        return torch.cat(pieces, dim=1)


def _calls(processed: Mapping[str, Any]) -> Iterator[dict[str, Tensor]]:
    """The tower's arguments, with no padding. Tiles go one by one, which keeps their activations in the cache."""
    pixels = processed["pixel_values"]
    if pixels.ndim == 5:
        yield from ({"pixel_values": tile} for tile in pixels.split(1, dim=1))
    elif (places := processed.get("image_position_ids")) is not None:
        real = places[0, :, 0] >= 0
        yield {"pixel_values": pixels[:, real], "image_position_ids": places[:, real]}
    else:
        names = ("pixel_values", "image_sizes", "image_grid_thw")
        yield {name: torch.as_tensor(processed[name]) for name in names if name in processed}


def _load_tower(folder: Path, device: torch.device, dtype: torch.dtype) -> Any:
    settings = read_settings(folder / "config.json")
    settings.pop("quantization_config", None)
    config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
    with init_empty_weights(include_buffers=False):
        model = transformers.AutoModel.from_config(config, dtype=dtype)
    for name, _ in list(model.named_children()):
        if not TOWER.match(name):
            delattr(model, name)

    saved = {_OPTIONAL.sub("", name): stored for name, stored in saved_tensors(folder).items() if TOWER.match(name)}
    weights = {}
    for name, empty in model.state_dict().items():
        stored = saved.pop(_OPTIONAL.sub("", name), None)
        weight = stored.widen(ALL) if stored else None
        if weight is None or weight.numel() != empty.numel() or weight.itemsize < 2 or not weight.is_floating_point():
            raise ValueError(f"its {name} is missing or quantized, and a tower must be saved as plain floats")
        weights[name] = weight.to(device, dtype, copy=True).view(empty.shape)
    if unused := [name for name in saved if not name.endswith(("position_ids", "inv_freq"))]:
        raise ValueError(f"it has a tensor {unused[0]} that its config has no place for")
    model.load_state_dict(weights, assign=True)
    return model.to(device).eval().requires_grad_(False)
