"""The kernels that a device offers, and the choice between Triton's and torch's."""

import functools
import logging
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenport_server.kernels import reference
from tokenport_server.kernels.device_batch import DeviceBatch
from tokenport_server.kernels.operands import (
    Activation,
    Convolution,
    DeltaRule,
    Heads,
    Matrix,
    Norm,
    Router,
    Routes,
    Stack,
    Stream,
    Terms,
    Weight,
)

_log = logging.getLogger(__name__)


class Kernels(Protocol):
    """Caches are contiguous and [blocks, BLOCK_SIZE, kv_heads, head_dim]. `kind` picks the batch's block tables.

    An FP8 cache takes the nearest number that it holds, and is read in the queries' dtype.
    The keys, values and queries of `store` and `attend` may be strided; every other tensor is contiguous.
    """

    @property
    def CAPTURABLE(self) -> bool:
        """Whether a decode step depends on the host only for its number of rows, as a CUDA graph requires."""

    def linear(self, x: Tensor, weight: Weight, bias: Tensor | None, dtype: torch.dtype | None = None) -> Tensor:
        """[rows, inputs] times the transpose of [outputs, inputs]. Packed weights are never widened whole.

        The product is in `dtype`, or else in that of `x`. Only with a `dtype` may the weights be wider than `x`.
        """

    def add_norm(self, stream: Stream, norm: Norm | None) -> tuple[Tensor, Tensor]:
        """The norm of the stream's sum, and that sum. Without a norm, both are the sum."""

    def activate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        """Each row's first half is the gate, and its second half is `up`."""

    def add_norm_linear(self, stream: Stream, norm: Norm | None, matrix: Matrix) -> tuple[Tensor, Tensor]:
        """`add_norm` and `linear`, in as few kernels as may be: the product, and the stream's sum."""

    def add_norm_mlp(
        self, stream: Stream, norm: Norm | None, gate_up: Matrix, down: Matrix, activation: Activation
    ) -> tuple[Tensor, Tensor]:
        """`add_norm`, `linear`, `activate` and `linear` again, in the same way."""

    def route(self, logits: Tensor, router: Router) -> Routes:
        """From float32 [rows, experts]. A row of NaN still gets experts that exist."""

    def mix_experts(
        self, x: Tensor, routes: Routes, gate_up: Stack, down: Stack, activation: Activation, shared: Tensor | None
    ) -> Tensor:
        """For each row, the weighted sum of its experts' MLPs, plus its row of `shared`."""

    def group(self, keys: Tensor, count: int) -> Any:
        """Which rows have each key, for `add_terms`. The keys are int32, and less than `count`."""

    def add_terms(self, product: Tensor, x: Tensor, terms: Terms, groups: Any) -> None:
        """Add to each row of `product` its adapter's term of `x`. The rows were grouped by their slot."""

    def store(
        self, keys: Tensor, values: Tensor, key_cache: Tensor, value_cache: Tensor, batch: DeviceBatch, kind: int = 0
    ) -> None:
        """Write [rows, kv_heads, head_dim] to the batch's slots."""

    def mean_squares(self, qkv: Tensor, sizes: tuple[int, int], widths: tuple[int, int]) -> Tensor:
        """Float32 [rows, 2]: the sums of squares of a row's first two runs of values, each divided by its width."""

    def rope_store(
        self,
        qkv: Tensor,
        heads: Heads,
        squares: Tensor | None,
        rotations: Tensor | None,
        key_cache: Tensor,
        value_cache: Tensor,
        batch: DeviceBatch,
        kind: int = 0,
    ) -> Tensor:
        """Norm, clip and rotate, store the keys and values, and return the queries by head.

        With `squares`, from `mean_squares`, the norms of queries and of keys span all heads.
        `rotations` is [positions, 2 * frequencies] in float32: the cosines, then the sines.
        """

    def attend(
        self,
        queries: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        batch: DeviceBatch,
        scale: float,
        window: int = 0,
        softcap: float = 0.0,
        sinks: Tensor | None = None,
        kind: int = 0,
        last_seen: Tensor | None = None,
    ) -> Tensor:
        """Causal attention of [rows, heads, head_dim] over the caches, which already hold those rows.

        A row sees the last `window` tokens, itself included; 0 is all. `sinks` is float32 [heads].
        With `last_seen`, which is that of the batch's images, a row also sees the later tokens up to there.
        """

    def convolve(self, x: Tensor, convolution: Convolution, histories: Tensor, batch: DeviceBatch) -> Tensor:
        """[rows, channels], from the first columns of `x`.

        `histories` is float32 [slots, (width - 1) * channels], with any stride from one slot to the next.
        """

    def delta_rule(self, qkv: Tensor, ba: Tensor, rule: DeltaRule, states: Tensor, batch: DeviceBatch) -> Tensor:
        """Each head's `q @ S`, as [rows, value_heads * value_dim]. `ba` is float32.

        `states` is float32 [slots, value_heads * key_dim * value_dim], with any stride from one slot to the next.
        """

    def apply_gate(self, x: Tensor, gates: Tensor, norm: Norm | None = None) -> Tensor:
        """`x * sigmoid(gates)`, where a row may have one gate. With a norm, each head's `norm(x) * silu(gates)`.

        `gates` may have any stride from one row to the next.
        """

    def least_kept(
        self, logits: Tensor, top: Tensor, inverse_temp: Tensor, top_k: NDArray[np.float64], top_p: NDArray[np.float64]
    ) -> Tensor:
        """Each row's lowest logit that passes top_k and then top_p, which are infinite where they filter nothing.

        Tokens weigh what they do in `pick`.
        """

    def pick(
        self, logits: Tensor, top: Tensor, floor: Tensor, inverse_temp: Tensor, min_p: Tensor, key: Tensor
    ) -> Tensor:
        """For each row, the token that wins the race of `noise`. With a negative key, the first of the heaviest.

        A token weighs exp((logit - top) * inverse_temp), or nothing if that is under `min_p` or its logit is under
        `floor`. All but `logits`, which may be overwritten, are [rows].
        """


@functools.cache
def select_kernels(device: torch.device | str, repeatable: bool = False) -> Kernels:
    """If `repeatable`, Triton's kernels give a row the same bits in any batch."""
    device = torch.device(device)
    if device.type != "cuda":
        return reference
    try:
        return _triton_kernels(device, repeatable)
    except Exception as error:  # Triton reports a missing compiler, driver or header in many ways
        _log.warning("Using torch's slower kernels, since Triton's do not run here: %s", error)
        return reference


def _triton_kernels(device: torch.device, repeatable: bool) -> Kernels:
    if torch.cuda.get_device_capability(device) < (8, 0):
        raise RuntimeError("they need a GPU of compute capability 8.0 or later")
    from tokenport_server.kernels.triton import TritonKernels

    kernels = TritonKernels(repeatable)
    # The first launch builds Triton's launcher with the system's C compiler.
    kernels.activate(torch.zeros(1, 32, device=device), Activation())
    torch.cuda.synchronize(device)
    return kernels
