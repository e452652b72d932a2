"""From a description to a program for the CPU kernels, with its weights packed into one arena that holds no address."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from msgspec.structs import astuple
from torch import Tensor

from tokenport_server.decoder.description import (
    Attention,
    Convolution,
    Decoder,
    DeltaNet,
    Experts,
    Half,
    LayerInputGate,
    LayerInputs,
    Linear,
    Mixer,
    Mlp,
    Norm,
    Parallel,
    Rope,
    ShortConv,
    Vector,
    find,
)
from tokenport_server.decoder.reader import Reader
from tokenport_server.kernels.cpu import attention, experts, heads, products, records, recurrent, rows
from tokenport_server.kernels.cpu.layout import Layout
from tokenport_server.kernels.cpu.memory import Arena, Bytes, round_up
from tokenport_server.kernels.cpu.packing import Packed, pack
from tokenport_server.kernels.cpu.program import Operation
from tokenport_server.kernels.cpu.strips import STRIP
from tokenport_server.kernels.quantized import Quantized

_PIECE = 4 << 20  # weights of a large matrix that are packed at a time. More are slower, and take more memory.

# An operation, or a layout's kernel by its place in `kernels_of`.
KernelName = Operation | tuple[Layout, int]


@dataclass
class Buffer:
    number: int
    width: int = 0
    per_row: int = 1  # its rows for each of the step's


@dataclass(frozen=True)
class Stop:
    """Before this instruction, the ranks add up a buffer."""

    instruction: int
    buffer: str
    logit_rows_only: bool


@dataclass(frozen=True)
class Site:
    """A product that a low-rank term may be added to: some of a linear's outputs."""

    number: int
    outputs: slice
    gated: bool


@dataclass
class Program:
    """It begins with embeddings in the buffer "stream", and a table's rows in "layer_inputs". It ends in "logits"."""

    dtype: torch.dtype
    arena: Bytes = field(default_factory=lambda: np.zeros(0, np.uint8))
    instructions: int = 0  # their offset
    length: int = 0
    cached: int = 0  # the instructions after which a step's keys, values and states are all written
    stops: list[Stop] = field(default_factory=list)
    kernels: dict[KernelName, int] = field(default_factory=dict)
    buffers: dict[str, Buffer] = field(default_factory=dict)
    caches: dict[int, tuple[int, int, int]] = field(default_factory=dict)  # by layer: window, heads, their padded size
    slot_floats: int = 0  # of all recurrent states
    tables: dict[str, tuple[list[Packed], float]] = field(default_factory=dict)  # by buffer, with their scales
    sites: dict[Linear, list[Site]] = field(default_factory=dict)
    # The most that any operation needs: bytes for each thread, bytes of levels for each row, and floats of attention's
    # states for each row and segment.
    scratch_bytes: int = 0
    row_bytes: int = 0
    state_floats: int = 0


def build_program(decoder: Decoder, reader: Reader) -> Program:
    return Builder(decoder, reader).build()


class Builder:
    def __init__(self, decoder: Decoder, reader: Reader) -> None:
        self._decoder, self._reader, self._hidden = decoder, reader, decoder.hidden
        self._arena, self._program = Arena(), Program(reader.dtype)
        self._instructions: list[np.void] = []
        self._leader: np.void | None = None  # the first of the instructions that share the open phase of rows
        self._logit_rows_only = False
        self._ropes: dict[Rope, int] = {}
        self._sites = 0

    def build(self) -> Program:
        decoder, program = self._decoder, self._program
        stream = self._buffer("stream", self._hidden)
        embedding = self._pack(decoder.embedding)
        program.tables["stream"] = embedding, decoder.embedding_scale
        halves = [half for layer in decoder.layers for half in layer]
        for rope in dict.fromkeys(find(Rope, decoder)):
            self._angles(rope)
        if decoder.layer_inputs:
            self._layer_inputs(decoder.layer_inputs)
        # What follows the last operation that mixes tokens is read by the head alone.
        mixing = max((index + 1 for index, half in enumerate(halves) if isinstance(half.operation, Mixer)), default=0)
        for index in range(mixing):
            self._stream_half(halves, index)
        self._logit_rows_only = True
        for name in program.tables:
            self._emit(rows.keep_logit_rows, buffer=self._buffer(name), width=program.buffers[name].width)
        for index in range(mixing, len(halves)):
            self._stream_half(halves, index)
        head = embedding if decoder.head == decoder.embedding else self._pack(decoder.head)
        fields = {"scale": decoder.logit_scale, "softcap": decoder.logit_softcap}
        self._product(decoder.head, self._normed(decoder.final_norm, stream), "logits", head, **fields)
        return self._seal()

    def _seal(self) -> Program:
        program = self._program
        program.instructions, program.length = self._arena.add(np.array(self._instructions)), len(self._instructions)
        program.arena = self._arena.seal()
        return program

    def _angles(self, rope: Rope) -> None:
        turns, frequencies = len(rope.frequencies), self._arena.add(np.array(rope.frequencies, np.float32))
        target = self._ropes[rope] = self._buffer(f"angles {len(self._ropes)}", 2 * turns)
        axes = self._arena.add(np.array(rope.axes, np.int32)) if rope.axes else 0
        self._emit(heads.find_angles, target=target, frequencies=frequencies, axes=axes, turns=turns, scale=rope.scale)

    def _layer_inputs(self, inputs: LayerInputs) -> None:
        self._program.tables["layer_inputs"] = self._pack(inputs.table), inputs.table_scale
        target, width = self._buffer("layer_inputs", inputs.table.inputs + STRIP), inputs.norm.width
        source = self._product(inputs.projection, self._buffer("stream"), "wide", scale=inputs.projection_scale)
        sizes = {"pieces": inputs.table.inputs // width, "width": width}
        self._add_norm(target, source, inputs.norm, base=target, total_scale=inputs.scale, **sizes)

    def _stream_half(self, halves: list[Half], index: int) -> None:
        """One of all layers' halves, and what follows if it ends its layer."""
        stream = self._buffer("stream")
        self._half(halves[index], stream, stream, stream)
        if self._decoder.adds_image_features and index + 1 in (ends := [*accumulate(map(len, self._decoder.layers))]):
            fields = {"layer": ends.index(index + 1), "logit_rows_only": self._logit_rows_only}
            self._emit(rows.add_image_features, target=stream, width=self._hidden, **fields)

    def _half(self, half: Half, stream: int, base: int, target: int) -> None:
        """target = base + the half's update of `stream`, times its stream scale."""
        x, name = self._normed(half.norm, stream, f"normed {target}"), "update"
        match half.operation:
            case Attention() as operation:
                self._attention(operation, x)
            case DeltaNet() as operation:
                self._delta_net(operation, x)
            case ShortConv(bcx, convolution, out):
                self._product(out, self._convolve(convolution, self._product(bcx, x, "wide"), gated=True), name)
            case Mlp() as operation:
                self._mlp(operation, x)
            case Experts() as operation:
                self._experts(operation, x, stream)
            case LayerInputGate(gate, out, activation, layer):
                ups: dict[str, Any] = {"ups": self._buffer("layer_inputs"), "up_column": layer * gate.outputs}
                self._product(out, self._product(gate, x, "wide", activation=astuple(activation), **ups), name)
            case Parallel(branches):
                total = self._buffer(name := f"sum {target}", self._hidden)
                for index, branch in enumerate(branches):
                    self._half(branch, x, total if index else 0, total)
        if half.partial:
            self._stop(name)
        total_scale = self._reader.vector(half.stream_scale).item() if half.stream_scale else 1.0
        scales = {"scale": half.residual_scale, "total_scale": total_scale}
        self._add_norm(target, self._buffer(name), half.post_norm, base=base, **scales)

    def _attention(self, operation: Attention, x: int) -> None:
        program, dim, group = self._program, operation.head_dim, operation.heads // operation.kv_heads
        padded = round_up(dim, STRIP)
        program.caches[operation.cache] = operation.window, operation.kv_heads, padded
        program.scratch_bytes = max(program.scratch_bytes, attention.scratch_bytes(group, padded))
        program.state_floats = max(program.state_floats, operation.heads * (padded + attention.STATE_EXTRA))
        copied = ("kv_heads", "head_dim", "borrows", "window", "both_ways", "growth_period", "scale", "clip", "softcap")
        fields = {name: getattr(operation, name) for name in (*copied, "query_growth")}
        fields |= {name: self._norm(getattr(operation, name)) for name in ("query_norm", "key_norm", "value_norm")}
        fields |= {
            "source": self._product(operation.qkv, x, "wide"),
            "queries": self._buffer("queries", operation.heads * dim),
            "target": self._buffer("attended", operation.heads * dim),
            "group": group,
            "padded_dim": padded,
            "cache": list(program.caches).index(operation.cache),
            "sinks": self._vector(operation.sinks),
        }
        if operation.rope:
            fields |= {"angles": self._ropes[operation.rope], "turns": len(operation.rope.frequencies)}
        if operation.norms_span_heads:
            fields["squares"] = self._buffer("squares", 2)
            self._emit(heads.mean_head_squares, **fields)
            self._stop("squares")
        self._emit(heads.place_heads, **fields)
        if not operation.borrows:
            program.cached = len(self._instructions)
        self._emit(attention.attend, **fields)
        if operation.gate:
            self._gate(fields["target"], operation.heads * dim, operation.gate, x)
        self._product(operation.out, fields["target"], "update")

    def _delta_net(self, operation: DeltaNet, x: int) -> None:
        program, count, key_dim, dim = self._program, operation.value_heads, operation.key_dim, operation.value_dim
        padded, qkvz = round_up(dim, recurrent.TILE), self._product(operation.qkvz, x, "wide")
        program.scratch_bytes = max(program.scratch_bytes, 4 * key_dim * recurrent.TILE)
        self._emit(
            recurrent.delta_rule,
            ba=self._product(operation.ba, x, "ba"),
            source=self._convolve(operation.convolution, qkvz, gated=False),
            gates=qkvz,
            outputs=self._buffer("delta rule", count * (padded + recurrent.FACTORS)),
            target=self._buffer("attended", count * dim),
            heads=count,
            group=count // operation.key_heads,
            keys=operation.key_heads * key_dim,
            key_dim=key_dim,
            value_dim=dim,
            padded_dim=padded,
            rates=self._arena.add(self._reader.vector(operation.log_rates).exp().numpy()),
            step_bias=self._vector(operation.step_bias),
            norm=self._norm(operation.norm),
            state=self._state(count * key_dim * padded),
        )
        program.cached = len(self._instructions)
        self._product(operation.out, self._buffer("attended"), "update")

    def _convolve(self, convolution: Convolution, source: int, gated: bool) -> int:
        channels, width = convolution.channels, convolution.width
        padded = round_up(channels, STRIP)
        bias = self._reader.vector(convolution.bias) if convolution.bias else torch.zeros(channels)
        weights = np.pad(torch.vstack([bias, self._reader.taps(convolution)]).numpy(), [(0, 0), (0, padded - channels)])
        target = self._buffer("convolved", channels + recurrent.TILE)  # the last head's values are read as whole tiles
        sizes = {"channels": channels, "padded": padded, "width": width, "state": self._state((width - 1) * padded)}
        arrays = {"bias": self._arena.add(weights[0]), "weights": self._arena.add(weights[1:])}
        self._emit(recurrent.convolve, source=source, target=target, gated=gated, **sizes, **arrays)
        self._program.cached = len(self._instructions)
        return target

    def _state(self, floats: int) -> int:
        self._program.slot_floats += floats
        return self._program.slot_floats - floats

    def _gate(self, target: int, width: int, gate: Linear, x: int) -> None:
        gates = self._product(gate, x, "wide")
        self._emit(recurrent.gate, target=target, gates=gates, width=width, single=gate.outputs == 1)

    def _mlp(self, mlp: Mlp, x: int) -> int:
        units = self._product(mlp.gate_up, x, "wide", gated=True, activation=astuple(mlp.activation))
        return self._product(mlp.down, units, "update")

    def _experts(self, operation: Experts, x: int, stream: int) -> None:
        router, mlp, count = operation.router, operation.routed, operation.router.linear.outputs
        shared = self._mlp(operation.shared, x) if operation.shared else 0
        if operation.shared_gate:
            self._gate(shared, self._hidden, operation.shared_gate, x)
        scores = self._product(router.linear, self._normed(router.norm, stream, "routed") if router.norm else x, "wide")
        gate_up = [self._pack(mlp.gate_up, expert, gated=True)[0] for expert in range(count)]
        down = [self._pack(mlp.down, expert)[0] for expert in range(count)]
        sizes = {"experts": count, "top_k": router.top_k, "band": _band([*gate_up, *down])}
        choices = self._buffer("choices", 3 * router.top_k)
        self._program.scratch_bytes = max(self._program.scratch_bytes, experts.scratch_bytes(count))
        self._emit(
            experts.route,
            **sizes,
            **{name: getattr(router, name) for name in ("groups", "top_groups", "normalize", "scale")},
            scores=scores,
            choices=choices,
            sigmoid=router.scoring == "sigmoid",
            choice_bias=self._vector(router.choice_bias),
            expert_scales=self._vector(router.expert_scales),
        )
        activation = astuple(mlp.activation)
        units = self._multiply(gate_up, x, "picks' units", gathers=True, gated=True, activation=activation, **sizes)
        source, target = self._multiply(down, units, "picks' updates", **sizes), self._buffer("update", self._hidden)
        picks = {"choices": choices, "top_k": router.top_k, "width": self._hidden}
        self._emit(experts.combine, target=target, base=shared, source=source, **picks)

    def _product(
        self, linear: Linear, source: int, target: str, held: list[Packed] | None = None, **fields: Any
    ) -> int:
        """One instruction for each run of outputs that is held in one layout."""
        gated = fields.get("gated", False)
        for packed in held or self._pack(linear, gated=gated):
            own = {"column": packed.first, "band": _band([packed])}
            if "up_column" in fields:
                own["up_column"] = fields["up_column"] + packed.first
            if linear.role in ("layer", "router"):
                own["number"] = self._sites = self._sites + 1
                site = Site(self._sites, slice(packed.first, packed.first + packed.outputs), gated)
                self._program.sites.setdefault(linear, []).append(site)
            self._multiply([packed], source, target, **fields | own)
        return self._buffer(target)

    def _multiply(self, stack: list[Packed], source: int, name: str, **fields: Any) -> int:
        program, matrices = self._program, []
        for packed in stack:
            row_bytes = packed.layout.row_bytes(packed.inputs)
            scratch = products.scratch_bytes(fields["band"], row_bytes, packed.order_size)
            program.scratch_bytes = max(program.scratch_bytes, scratch)
            program.row_bytes = max(program.row_bytes, row_bytes)
            copied = {key: getattr(packed, key) for key in records.MATRIX.names or () if hasattr(packed, key)}
            kernels = {"round_row": self._kernel((packed.layout, 0)), "multiply": self._kernel((packed.layout, 1))}
            matrices.append(records.filled(records.MATRIX, row_bytes=row_bytes, **copied, **kernels))
        width = stack[0].first + stack[0].count * STRIP // (2 if fields.get("gated") else 1)
        target, offset = self._buffer(name, width, fields.get("top_k", 1)), self._arena.add(np.array(matrices))
        self._emit(products.product, source=source, target=target, matrices=offset, **{"scale": 1.0} | fields)
        return target

    def _pack(self, linear: Linear, expert: int = 0, gated: bool = False) -> list[Packed]:
        """A router and a table gain nothing from a faster layout, and float32 is asked for to be exact."""
        exact = linear.role in ("router", "table") or self._reader.dtype == torch.float32
        pieces = self._pieces(linear, expert, gated)
        return pack(self._arena, pieces, gated=gated, exact=exact, head=linear.role == "head")

    def _pieces(self, linear: Linear, expert: int, gated: bool) -> Iterator[tuple[Tensor | Quantized, Tensor | None]]:
        """A mixer's matrices and an expert's are not cut, since some sources can only read all of one."""
        is_mlp = (gated or linear.columns.axis == "units") and not linear.experts
        size = round_up(-(-_PIECE // linear.inputs), STRIP)
        for piece in linear.split(size, gated) if is_mlp or linear.role in ("head", "table") else [linear]:
            whole = gated or linear.experts
            for matrix in [self._reader.matrix(piece, expert)] if whole else self._reader.parts(piece):
                yield matrix.weight, matrix.bias

    def _normed(self, norm: Norm | None, source: int, name: str = "normed") -> int:
        return self._add_norm(self._buffer(name, self._hidden), source, norm) if norm else source

    def _add_norm(self, target: int, source: int, norm: Norm | None, **fields: float) -> int:
        plain = {"pieces": 1, "width": self._hidden, "scale": 1.0, "total_scale": 1.0}
        self._emit(rows.add_norm, target=target, source=source, norm=self._norm(norm), **plain | fields)
        return target

    def _norm(self, norm: Norm | None) -> tuple[int, int, float]:
        return (self._vector(norm.weight), norm.width, norm.epsilon) if norm else (0, 0, 0.0)

    def _vector(self, vector: Vector | None) -> int:
        return self._arena.add(self._reader.vector(vector).numpy()) if vector else 0

    def _buffer(self, name: str, width: int = 0, per_row: int = 1) -> int:
        buffer = self._program.buffers.setdefault(name, Buffer(len(self._program.buffers) + 1))
        buffer.width, buffer.per_row = max(buffer.width, width), max(buffer.per_row, per_row)
        return buffer.number

    def _kernel(self, name: KernelName) -> int:
        return self._program.kernels.setdefault(name, len(self._program.kernels))

    def _stop(self, buffer: str) -> None:
        self._program.stops.append(Stop(len(self._instructions), buffer, self._logit_rows_only))
        self._leader = None

    def _emit(self, operation: Operation, **fields: Any) -> None:
        record = self._arena.add(records.filled(operation.record, **fields))
        instruction = records.filled(
            records.INSTRUCTION, kernel=self._kernel(operation), record=record, logit_rows_only=self._logit_rows_only
        )
        self._instructions.append(instruction)
        if not operation.by_row:
            self._leader = None
            return
        self._leader = instruction if self._leader is None else self._leader
        self._leader["by_row"] += 1


def _band(matrices: list[Packed]) -> int:
    return products.band_rows(max(packed.layout.row_bytes(packed.inputs) for packed in matrices))
