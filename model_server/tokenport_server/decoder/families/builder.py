"""The parts that families are put together from. Their defaults are Llama's."""

import math
from collections.abc import Callable
from typing import Any, Literal

import torch

from tokenport_server.decoder.description import (
    Activation,
    Attention,
    Axis,
    Convolution,
    Decoder,
    Experts,
    Half,
    Linear,
    Mlp,
    Norm,
    Operation,
    Part,
    Role,
    Rope,
    Router,
    Span,
    Vector,
)

Halves = tuple[Half, ...]

_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
_GELU = Activation(_GELU_SLOPE, 0.044715 * _GELU_SLOPE)
_ACTIVATIONS = {"silu": Activation(), "swish": Activation(), "gelu_pytorch_tanh": _GELU, "gelu_new": _GELU}
_ROPES = ("default", "linear", "llama3", "yarn", "proportional", "longrope")
# The families with three rope positions, and how many frequencies each position has unless the config says.
_ROPE_SHARES = {"qwen3_vl_text": (24, 20, 20), "qwen3_5_text": (11, 11, 10), "qwen3_5_moe_text": (11, 11, 10)}


class Unsupported(Exception):
    """The model has something that no description holds."""


class Options:
    """A config that notes which of its options have been read."""

    def __init__(self, config: Any) -> None:
        self.unnoted = config
        self.read: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        self.read.add(name)
        return getattr(self.unnoted, name)


class Modules:
    """Names the tensors under one prefix."""

    def __init__(self, config: Options, prefix: str, norm_offset: float) -> None:
        self.config, self.prefix = config, prefix
        self.hidden: int = config.hidden_size
        self._norm_offset = norm_offset

    def vector(self, name: str, size: int, axis: Axis | None = None, **fields: float) -> Vector:
        return Vector(self.prefix + name, size, Span(0, size, axis), **fields)

    def norm(self, name: str | None, size: int | None = None, axis: Axis | None = None) -> Norm:
        """Without a name, it has no weights."""
        size = size or self.hidden
        weight = self.vector(f"{name}.weight", size, axis, offset=self._norm_offset) if name else None
        return Norm(weight, getattr(self.config, self._option("norm_eps", "rms_norm_eps")), size)

    def linear(self, name: str, outputs: int, inputs: int, role: Role = "layer", bias: bool = False) -> Linear:
        """One that every rank holds whole."""
        return Linear((Part(self.prefix + name, (outputs, inputs), Span(0, outputs), bias),), Span(0, inputs), role)

    def into(self, *parts: tuple[str, int, Axis], bias: bool = False, experts: int = 0) -> Linear:
        """From the residual stream. Neighbours with one name are consecutive outputs of one saved layer."""
        built: list[Part] = []
        for index, (name, size, axis) in enumerate(parts):
            before, whole = (sum(n for other, n, _ in some if other == name) for some in (parts[:index], parts))
            built.append(Part(self.prefix + name, (whole, self.hidden), Span(0, size, axis, offset=before), bias))
        return Linear(tuple(built), Span(0, self.hidden), experts=experts)

    def interleaved(self, name: str, groups: int, *runs: int, bias: bool = False) -> Linear:
        """From the residual stream. The saved layer has, for each group of heads, a run of each part's outputs."""
        stride, parts = sum(runs), []
        for index, run in enumerate(runs):
            rows = Span(0, groups * run, "heads", offset=sum(runs[:index]), run=run, stride=stride)
            parts.append(Part(self.prefix + name, (groups * stride, self.hidden), rows, bias))
        return Linear(tuple(parts), Span(0, self.hidden))

    def convolution(self, name: str, width: int, axis: Axis, *channels: int, bias: bool = False) -> Convolution:
        """Ranks divide each run of `channels` alike."""
        spans = (Span(0, run * width, axis, offset=sum(channels[:i]) * width) for i, run in enumerate(channels))
        weights = tuple(Vector(f"{self.prefix}{name}.weight", sum(channels) * width, span) for span in spans)
        return Convolution(weights, width, self.vector(f"{name}.bias", sum(channels), axis) if bias else None)

    def back(self, name: str, inputs: int, axis: Axis, bias: bool = False, experts: int = 0) -> Linear:
        """To the residual stream."""
        part = Part(self.prefix + name, (self.hidden, inputs), Span(0, self.hidden), bias)
        return Linear((part,), Span(0, inputs, axis), experts=experts)

    def _option(self, rare: str, usual: str) -> str:
        """Which of its two names an option has in this config."""
        return rare if hasattr(type(self.config.unnoted), rare) else usual


class Layer(Modules):
    def __init__(self, model: "Model", index: int, norm_offset: float) -> None:
        super().__init__(model.config, f"model.layers.{index}.", norm_offset)
        self.index = index
        self._model = model

    @property
    def type(self) -> str:
        return self.config.layer_types[self.index]

    @property
    def window(self) -> int:
        """Where the config gives each layer a type."""
        if self.type not in ("full_attention", "sliding_attention"):
            raise Unsupported(f"it has a layer of the type {self.type!r}")
        window = self.config.sliding_window
        return window if self.type == "sliding_attention" else 0

    @property
    def head_dim(self) -> int:
        return getattr(self.config, "head_dim", None) or self.hidden // self.config.num_attention_heads

    @property
    def activation(self) -> Activation:
        option = self._option("hidden_activation", "hidden_act")
        if (name := getattr(self.config, option)) not in _ACTIVATIONS:
            raise Unsupported(f"its {option} is {name!r}")
        return _ACTIVATIONS[name]

    def rope(self, head_dim: int | None = None, *, partial: bool = False) -> Rope:
        """Only the families that are `partial` heed `partial_rotary_factor` in a plain rope."""
        by_type = "rope_type" not in self.config.rope_parameters
        return self._model.rope(self.type if by_type else None, head_dim or self.head_dim, partial)

    def attention(
        self,
        *,
        names: tuple[str, ...] = ("q_proj", "k_proj", "v_proj"),
        out_name: str = "o_proj",
        bias: bool = False,
        out_bias: bool | None = None,
        qk_norm: Literal["head", "all"] | None = None,
        **fields: Any,
    ) -> Attention:
        """`fields` are those of Attention."""
        heads = self.config.num_attention_heads
        dim = fields.pop("head_dim", None) or self.head_dim
        kv_heads = fields.pop("kv_heads", None) or self.config.num_key_value_heads
        sizes: list[tuple[int, Axis]] = [(heads * dim, "heads"), *2 * [(kv_heads * dim, "kv_heads")]]  # type: ignore[list-item]
        parts = [(f"self_attn.{name}", *size) for name, size in zip(names, sizes, strict=False)]
        if qk_norm:
            for field, name, size in zip(("query_norm", "key_norm"), "qk"[: len(names)], sizes, strict=False):
                fields[field] = self.norm(f"self_attn.{name}_norm", *(size if qk_norm == "all" else (dim, None)))
        if "rope" not in fields:
            fields["rope"] = self.rope(dim)
        return Attention(
            qkv=self.into(*parts, bias=bias),
            out=self.back(f"self_attn.{out_name}", heads * dim, "heads", bias if out_bias is None else out_bias),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=dim,
            norms_span_heads=qk_norm == "all",
            **{"scale": dim**-0.5, "cache": self.index, **fields},
        )

    def mlp(
        self,
        module: str = "mlp",
        width: int | None = None,
        *,
        names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
        bias: bool = False,
        experts: int = 0,
        activation: Activation | None = None,
    ) -> Mlp:
        width = width or self.config.intermediate_size
        gate, up, down = (f"{module}.{name}" for name in names)
        return Mlp(
            self.into((gate, width, "units"), (up, width, "units"), bias=bias, experts=experts),
            self.back(down, width, "units", bias, experts),
            activation or self.activation,
        )

    def router(self, count: int, module: str = "mlp.gate", bias: bool = False, **fields: Any) -> Router:
        """`fields` are those of Router."""
        top_k = fields.pop("top_k", None) or self.config.num_experts_per_tok
        return Router(self.linear(module, count, self.hidden, "router", bias), top_k, **fields)

    def experts(
        self,
        router: Router,
        width: int | None = None,
        module: str = "mlp.experts",
        shared: Mlp | None = None,
        **fields: Any,
    ) -> Experts:
        """`fields` are those of `mlp`."""
        return Experts(router, self.mlp(module + ".{}", width, experts=router.linear.outputs, **fields), shared)

    def pre_norm(self, mixer: Operation, feed_forward: Operation, residual_scale: float = 1.0) -> Halves:
        return (
            Half(self.norm("input_layernorm"), mixer, residual_scale=residual_scale),
            Half(self.norm("post_attention_layernorm"), feed_forward, residual_scale=residual_scale),
        )


class Model(Modules):
    """`context` is the most tokens that a sequence will have."""

    def __init__(self, config: Options, context: int, tied: bool, norm_offset: float) -> None:
        super().__init__(config, "model.", norm_offset)
        self._context, self._tied = context, tied
        self._ropes: dict[tuple[str | None, int, bool], Rope] = {}

    def decoder(self, layer: Callable[[Layer], Halves], final_norm: str = "norm", **fields: Any) -> Decoder:
        """`fields` are those of Decoder."""
        shape = self.config.vocab_size, self.hidden
        embedding = self.linear("embed_tokens", *shape, "head" if self._tied else "table")
        head = embedding if self._tied else Modules(self.config, "", 0).linear("lm_head", *shape, "head")
        layers = tuple(layer(Layer(self, index, self._norm_offset)) for index in range(self.config.num_hidden_layers))
        return Decoder(embedding, layers, self.norm(final_norm), head, **fields)

    def rope(self, layer_type: str | None, head_dim: int, partial: bool) -> Rope:
        if (key := (layer_type, head_dim, partial)) not in self._ropes:
            self._ropes[key] = self._make_rope(*key)
        return self._ropes[key]

    def _make_rope(self, layer_type: str | None, head_dim: int, partial: bool) -> Rope:
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        settings = self.config.rope_parameters[layer_type] if layer_type else self.config.rope_parameters
        if (kind := settings["rope_type"]) not in _ROPES:
            raise Unsupported(f"its rope_type is {kind!r}")
        if kind == "default":
            dim = int(head_dim * (settings.get("partial_rotary_factor", 1.0) if partial else 1.0))
            frequencies, scale = 1 / settings["rope_theta"] ** (torch.arange(0, dim, 2) / dim), 1.0
        else:  # longrope has one table for short sequences and one for long ones. Cached keys cannot switch.
            frequencies, scale = ROPE_INIT_FUNCTIONS[kind](
                self.config.unnoted, seq_len=self._context, layer_type=layer_type
            )
        return Rope(tuple(frequencies.tolist()), float(scale), self._rope_axes(settings, len(frequencies)))

    def _rope_axes(self, settings: dict[str, Any], frequencies: int) -> tuple[int, ...]:
        """Frequencies take an image's time, row and column in turn, until the last two have had their shares."""
        if not (usual := _ROPE_SHARES.get(self.config.unnoted.model_type)):
            return ()
        shares = settings.get("mrope_section", usual)
        return tuple(index % 3 if index // 3 < shares[index % 3] else 0 for index in range(frequencies))
