"""AWQ checkpoints, in AutoAWQ's GEMM layout."""

from torch import Tensor

from tokenport_server.kernels.quantized import Quantized
from tokenport_server.weights.quantized.integers import even_groups, from_zero_points, unpack
from tokenport_server.weights.quantized.quantization import Quantization, Saved, Settings, require


def describe(settings: Settings) -> Quantization:
    require(settings, "bits", 4)
    for key in ("version", "format"):
        require(settings, key, "gemm", "GEMM")
    require(settings, "zero_point", True)
    return Quantization("awq-4bit", 4, read=_read)


def _read(saved: Saved) -> Quantized | None:
    """qweight is [inputs, outputs in words], qzeros [groups, outputs in words] and scales [groups, outputs]."""
    if set(saved) == {"scales"}:  # as on Falcon, MPT and BLOOM
        raise ValueError("it scales its activations")
    if "qweight" not in saved:
        return None
    codes, scales = _by_output(saved["qweight"]), saved["scales"].T
    return from_zero_points(codes, 4, scales, _by_output(saved["qzeros"]), even_groups(codes.shape[1], scales.shape[1]))


def _by_output(words: Tensor) -> Tensor:
    """A word holds its four even outputs, and then its four odd ones."""
    return unpack(words, 4).view(len(words), -1, 2, 4).permute(1, 3, 2, 0).reshape(-1, len(words))
