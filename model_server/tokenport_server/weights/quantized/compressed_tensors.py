"""compressed-tensors checkpoints, from llm-compressor. Their rules for rounding activations are not applied."""

from functools import partial

from tokenport_server.kernels.quantized import Quantized
from tokenport_server.weights.quantized import fp8
from tokenport_server.weights.quantized.integers import even_groups, from_zero_points, unpack
from tokenport_server.weights.quantized.quantization import Quantization, Saved, Settings, require


def describe(settings: Settings) -> Quantization:
    layout = require(settings, "format", "pack-quantized", "float-quantized", "naive-quantized")
    require(settings.get("sparsity_config") or {}, "format", "dense")
    if settings.get("transform_config"):
        raise ValueError("it has a transform_config, which tokenport does not apply")
    schemes = [group["weights"] for group in settings["config_groups"].values() if group.get("weights")]
    if layout == "pack-quantized":
        bits = min(require(scheme, "num_bits", 4, 8) for scheme in schemes)
        return Quantization(f"compressed-tensors-w{bits}a16", bits, read=_read_packed)
    for scheme in schemes:
        require(scheme, "type", "float")
        require(scheme, "symmetric", True)
    block = next(filter(None, (scheme.get("block_structure") for scheme in schemes)), None)
    return Quantization("compressed-tensors-fp8", 8, fp8=True, read=partial(fp8.read, block))


def _read_packed(saved: Saved) -> Quantized | None:
    """weight_packed is [outputs, inputs in words], and weight_zero_point [outputs in words, groups]."""
    if "weight_packed" not in saved:
        return None
    words, (outputs, inputs) = saved["weight_packed"], saved["weight_shape"].tolist()
    bits = 32 * words.shape[1] // inputs
    scales = saved["weight_scale"]
    scales = scales.reshape(outputs if scales.numel() > 1 else 1, -1).expand(outputs, -1)
    zeros = saved.get("weight_zero_point")
    if zeros is not None and zeros.itemsize == 1:  # older versions save them signed, and do not pack them
        zeros = (zeros.int() + (1 << bits - 1)).expand_as(scales)
    elif zeros is not None:
        zeros = unpack(zeros.T, bits).T[:outputs]
    groups = saved.get("weight_g_idx")
    if groups is None or groups.min() < 0:  # -1 stands for no act-order
        groups = even_groups(inputs, scales.shape[1])
    return from_zero_points(unpack(words, bits)[:, :inputs], bits, scales, zeros, groups.long())
