"""What the kernels of a torch device take, beside plain tensors. `decoder/description.py` gives the formulas."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from tokenport_server.kernels.packed import Packed

Weight = Tensor | Packed


class Matrix(NamedTuple):
    weight: Weight  # [outputs, inputs]
    bias: Tensor | None = None


class Stack(NamedTuple):
    """Matrices of one shape, with the outputs of each in turn."""

    weight: Weight  # [matrices * outputs, inputs]; if it is packed, it has no `order` of its own
    bias: Tensor | None
    matrices: int
    orders: Tensor | None = None  # [matrices, inputs]: each one's `Packed.order`

    @property
    def outputs(self) -> int:
        return len(self.weight) // self.matrices


class Norm(NamedTuple):
    weight: Tensor | None
    epsilon: float
    width: int


class Stream(NamedTuple):
    """The residual stream, before its last update is added: `(residual + scale * post_norm(delta)) * stream_scale`.

    The kernel that reads the stream next does that sum, which saves a launch.
    """

    delta: Tensor
    residual: Tensor | None = None
    scale: float = 1.0
    post_norm: Norm | None = None
    stream_scale: Tensor | None = None  # [1]

    @property
    def is_delta(self) -> bool:
        return self.residual is None and self.scale == 1 and self.post_norm is None and self.stream_scale is None


class Activation(NamedTuple):
    slope: float = 1.0
    cubic: float = 0.0
    up_offset: float = 0.0
    limit: float = 0.0


class Heads(NamedTuple):
    """What is done to a layer's queries, keys and values before attention."""

    queries: int
    borrows: bool = False  # there are only queries, and nothing is stored
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    clip: float = 0.0
    query_growth: float = 0.0
    growth_period: int = 1


class Convolution(NamedTuple):
    weights: Tensor  # [width, channels] float32, with the oldest value's first
    bias: Tensor | None = None
    gated: bool = False  # as in `ShortConv`: a row is b, c and x. Else SiLU follows, as in `DeltaNet`


class DeltaRule(NamedTuple):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    log_rates: Tensor
    step_bias: Tensor


class Router(NamedTuple):
    top_k: int
    sigmoid: bool = False  # else softmax
    choice_bias: Tensor | None = None
    groups: int = 1
    top_groups: int = 1
    normalize: bool = True
    scale: float = 1.0
    expert_scales: Tensor | None = None


class Routes(NamedTuple):
    """Each row's experts, best first."""

    experts: Tensor  # [rows, top_k] int32
    weights: Tensor  # [rows, top_k] float32


@dataclass(frozen=True)
class Terms:
    """The adapters' low-rank terms on one matrix: a row in slot s gains `x @ a.T @ b`.

    A kernel finds each term through `places`, so that adapters come and go under a CUDA graph with no padding.
    """

    by_slot: dict[int, tuple[Tensor, Tensor]]  # a is [rank, inputs], and b is [rank, outputs]
    places: Tensor  # [slots, 3] int64: the addresses of a and b, and the rank, which is 0 where there is no term
    most_rank: int  # a multiple of 16, and at least any term's rank
