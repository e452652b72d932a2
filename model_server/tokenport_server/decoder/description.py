"""What a decoder computes, as data. It holds no weights: its leaves name the tensors that a source has.

A family makes a description from a config. Sharding, rounding, LoRA and the CPU and device forms read nothing else.
Tensors are named as transformers names a text model's in memory.
"""

from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeVar

from msgspec import Struct
from msgspec.structs import astuple, replace

# What a dimension counts, and so how ranks divide it. Without one, every rank holds all of it.
Axis = Literal["heads", "kv_heads", "units"]
Role = Literal["layer", "router", "head", "table"]  # "router" is any small matrix of scores that is kept precise
T = TypeVar("T")


class Node(Struct, frozen=True, tag=True):
    """Equal nodes hash alike, and each can be written as JSON."""


class Span(Node, frozen=True):
    """Which rows or columns of a saved tensor are taken: number `start` up to `stop` of those that the pattern picks.

    The pattern begins at `offset`, and picks `run` neighbours out of every `stride`.
    """

    start: int
    stop: int
    axis: Axis | None = None
    offset: int = 0
    run: int = 1
    stride: int = 1
    # A module that may have been quantized in an order of its inputs. If so, the span counts in that order.
    order_of: str = ""

    @property
    def size(self) -> int:
        return self.stop - self.start

    def of_expert(self, expert: int) -> "Span":
        return replace(self, order_of=self.order_of.format(expert))


class Vector(Node, frozen=True):
    """A small tensor, flattened and read as float32: `(saved + offset) * scale`."""

    name: str
    saved_size: int
    span: Span
    offset: float = 0.0
    scale: float = 1.0


class Part(Node, frozen=True):
    """Some outputs of one saved linear layer."""

    module: str  # in a stack of experts, "{}" stands for the expert's number
    saved_shape: tuple[int, int]
    rows: Span
    bias: bool = False


class Linear(Node, frozen=True):
    """A matrix whose outputs are those of each part in turn. A table is one too, whose rows are looked up."""

    parts: tuple[Part, ...]
    columns: Span
    role: Role = "layer"
    experts: int = 0  # if not 0, this stands for so many matrices of one shape

    @property
    def outputs(self) -> int:
        return sum(part.rows.size for part in self.parts)

    @property
    def inputs(self) -> int:
        return self.columns.size

    def rows(self, start: int, stop: int) -> "Linear":
        """Some of the outputs, so that a large matrix can be read a piece at a time."""
        parts = []
        for part in self.parts:
            first, end = max(start, 0), min(stop, part.rows.size)
            if first < end:
                rows = replace(part.rows, start=part.rows.start + first, stop=part.rows.start + end)
                parts.append(replace(part, rows=rows))
            start, stop = start - part.rows.size, stop - part.rows.size
        return replace(self, parts=tuple(parts))

    def split(self, size: int, gated: bool) -> Iterator["Linear"]:
        """Pieces of `size` outputs. Each piece of a `gated` matrix has some gates, and then their up projections."""
        half = self.outputs // 2
        runs = [self.rows(0, half), self.rows(half, 2 * half)] if gated else [self]
        for start in range(0, runs[0].outputs, step := size // len(runs)):
            yield replace(self, parts=tuple(part for run in runs for part in run.rows(start, start + step).parts))


class Norm(Node, frozen=True):
    """`x / sqrt(sum(x²) / width + epsilon) * weight`."""

    weight: Vector | None
    epsilon: float
    # The length of x. Where ranks add up their sums, it is the whole length, times the ranks that hold this one's part.
    width: int


class Rope(Node, frozen=True):
    """With n frequencies, a head's dimensions i and n + i turn by position * frequencies[i]. Those from 2n on stay."""

    frequencies: tuple[float, ...]
    scale: float = 1.0  # multiplies the cosines and sines
    axes: tuple[int, ...] = ()  # where a token has three positions, the one that each frequency takes


class Activation(Node, frozen=True):
    """`gate * sigmoid(slope * gate + cubic * gate³) * (up + up_offset)`, which is SiLU, tanh GELU or gpt-oss's."""

    slope: float = 1.0
    cubic: float = 0.0
    up_offset: float = 0.0
    limit: float = 0.0  # if not 0, `gate` is first clamped to at most this, and `up` to within it


class Attention(Node, frozen=True):
    """Causal attention. In order: `qkv`, the norms, `clip`, the rope, the scores, `softcap`, softmax, `gate`, `out`."""

    qkv: Linear  # the outputs are all queries, then all keys, then all values; only queries if `borrows`
    out: Linear
    heads: int
    kv_heads: int
    head_dim: int
    scale: float  # of the scores
    cache: int  # the number of the layer whose keys and values it reads
    borrows: bool = False  # that is an earlier layer, with the same window and sizes
    window: int = 0  # how many tokens a token sees, itself included; 0 is all
    both_ways: bool = False  # a token of an image sees the rest of that image too
    rope: Rope | None = None
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    norms_span_heads: bool = False  # a row's queries are normed as one vector, and its keys as one; else head by head
    clip: float = 0.0  # if not 0, queries, keys and values are clamped to within it
    softcap: float = 0.0  # if not 0, a score is softcap * tanh(score / softcap)
    sinks: Vector | None = None  # [heads]: one more score in each head's softmax, with no value
    # If not 0, a query is multiplied by 1 + query_growth * log(1 + position // growth_period).
    query_growth: float = 0.0
    growth_period: int = 1
    gate: Linear | None = None  # the heads' outputs are multiplied by the sigmoid of this


class Convolution(Node, frozen=True):
    """Each channel is a weighted sum of its own latest `width` values. Those before a text's start are zero."""

    weights: tuple[Vector, ...]  # end to end, they are [channels, width], with the oldest value's weight first
    width: int
    bias: Vector | None = None

    @property
    def channels(self) -> int:
        return sum(each.span.size for each in self.weights) // self.width


class ShortConv(Node, frozen=True):
    """`out(c * convolution(b * x))`."""

    bcx: Linear  # the outputs are b, then c, then x
    convolution: Convolution
    out: Linear


class DeltaNet(Node, frozen=True):
    """The gated delta rule. Each value head has a state S of [key_dim, value_dim], and neighbours share a key head.

    Queries, keys and values pass through the convolution and SiLU. Then each q and k is divided by
    `sqrt(sum(x²) + 1e-6)`, and q by `sqrt(key_dim)` too. For each token in turn:

        S *= exp(-exp(log_rates) * softplus(a + step_bias))
        S += outer(k, sigmoid(b) * (v - k @ S))

    The head gives `norm(q @ S) * silu(z)` to `out`.
    """

    qkvz: Linear  # the outputs are all queries, then all keys, all values and all of z
    ba: Linear  # b for each value head, then a
    convolution: Convolution
    log_rates: Vector  # [value_heads]
    step_bias: Vector  # [value_heads]
    norm: Norm
    out: Linear
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int


class Mlp(Node, frozen=True):
    gate_up: Linear  # the outputs are the gate's, then the up projection's
    down: Linear
    activation: Activation


class Router(Node, frozen=True):
    """Scores the experts, chooses `top_k` of them, and weighs each by its score. A tie goes to the lower number."""

    linear: Linear
    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    norm: Norm | None = None  # it reads this norm of the residual stream, and not the half's
    choice_bias: Vector | None = None  # [experts], added to the scores for the choice alone
    # The experts form equal groups, ranked by the sum of their two best. Only the `top_groups` best are chosen from.
    groups: int = 1
    top_groups: int = 1
    normalize: bool = True  # the chosen weights are divided by their sum...
    scale: float = 1.0  # ...and then multiplied by this
    expert_scales: Vector | None = None  # [experts] ...and by this


class Experts(Node, frozen=True):
    """The weighted sum of the chosen experts' outputs, biases included, plus the shared expert's."""

    router: Router
    routed: Mlp  # its linears are stacks
    shared: Mlp | None = None
    shared_gate: Linear | None = None  # of one output, whose sigmoid multiplies the shared expert's


class LayerInputGate(Node, frozen=True):
    """`out(activation(gate(x), up))`, where `up` is piece number `layer` of the row's `LayerInputs`."""

    gate: Linear
    out: Linear
    activation: Activation
    layer: int


class Parallel(Node, frozen=True):
    """The sum of the updates of halves that all read the same residual stream."""

    halves: "tuple[Half, ...]"


Mixer = Attention | DeltaNet | ShortConv  # the operations that read earlier tokens
Operation = Mixer | Mlp | Experts | LayerInputGate | Parallel


class Half(Node, frozen=True):
    """`stream = (stream + residual_scale * post_norm(operation(norm(stream)))) * stream_scale`."""

    norm: Norm | None
    operation: Operation
    post_norm: Norm | None = None
    residual_scale: float = 1.0
    stream_scale: Vector | None = None  # [1]
    partial: bool = False  # of one rank: the operation's output is added up over all ranks before `post_norm`


class LayerInputs(Node, frozen=True):
    """For each row, a vector of `norm.width` for each layer, made from its token and its scaled embedding.

    It is `(table[token] * table_scale + norm(projection(embedding) * projection_scale)) * scale`.
    """

    table: Linear
    table_scale: float
    projection: Linear
    projection_scale: float
    norm: Norm
    scale: float


class Decoder(Node, frozen=True):
    embedding: Linear  # equal to `head` if they are tied, and then it is held once
    layers: tuple[tuple[Half, ...], ...]
    final_norm: Norm
    head: Linear
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_softcap: float = 0.0  # applied after the scale, as `Attention.softcap` is
    layer_inputs: LayerInputs | None = None
    adds_image_features: bool = False  # to an image's rows after each of the first layers, as many as its tower makes

    @property
    def hidden(self) -> int:
        return self.embedding.inputs

    @property
    def vocab(self) -> int:
        return self.head.outputs


def find(kind: type[T], tree: object) -> Iterator[T]:
    """Every node of a kind in a node or a tuple of them, in the order of the fields."""
    if isinstance(tree, kind):
        yield tree
    if not isinstance(tree, Rope):  # which is long, and holds only numbers
        for child in astuple(tree) if isinstance(tree, Node) else tree if isinstance(tree, tuple) else ():
            yield from find(kind, child)


def rewrite(kind: type | tuple[type, ...], change: Callable[[Any], object], tree: T) -> T:
    """A copy in which `change` has replaced each node of a kind, inner ones first."""
    copy: Any = tree
    if isinstance(tree, tuple):
        copy = tuple(rewrite(kind, change, child) for child in tree)
    elif isinstance(tree, Node) and not isinstance(tree, Rope):
        copy = type(tree)(*rewrite(kind, change, astuple(tree)))
    return change(copy) if isinstance(copy, kind) else copy  # type: ignore[return-value]
