"""The fused decoder on a CPU: it owns the buffers and the cache, and hands each step to a program of kernels."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tokenport_server.decoder.contract import CacheLayout, Capacity
from tokenport_server.decoder.cpu_program import KernelName, Program, build_program
from tokenport_server.decoder.description import Decoder, Router, find
from tokenport_server.decoder.low_rank import runs_of
from tokenport_server.decoder.reader import Adapter, Reader
from tokenport_server.engine.blocks import BLOCK_SIZE, Kind
from tokenport_server.kernels.batch import PackedBatch
from tokenport_server.kernels.cpu import attention, compiler, products, records
from tokenport_server.kernels.cpu.cache import block_bytes
from tokenport_server.kernels.cpu.floats import FORMATS, Floats
from tokenport_server.kernels.cpu.memory import Arena, Bytes, round_up, row_stride, zeros
from tokenport_server.kernels.cpu.packing import kernels_of, look_up
from tokenport_server.kernels.cpu.program import Operation, run
from tokenport_server.kernels.cpu.strips import BYTE_PAIRS, FLOAT32, SHORT_PAIRS
from tokenport_server.kernels.cpu.team import Team

_BATCH_ARRAYS = ("positions", "row_starts", "logit_rows")
_RUN = 24  # a longer run of rows with one adapter is cut, so that the threads share it


class CpuDecoder:
    """Weights keep their size, and sums end in float32. The cache has 16-bit integers, unless the model is float32.

    With `reduce`, the description is one rank's: it sums a tensor over the ranks, in place.
    """

    def __init__(
        self,
        decoder: Decoder,
        weights: Reader | Program,
        threads: int,
        reduce: Callable[[torch.Tensor], None] | None = None,
    ) -> None:
        if not compiler.SUPPORTED:
            raise RuntimeError("the CPU kernels need AVX2 or a 64-bit Arm processor")
        program = self._program = weights if isinstance(weights, Program) else build_program(decoder, weights)
        self._kernels = np.array([_address(name) for name in program.kernels], np.int64)
        self._team, self._reduce, self._vocab = Team(threads), reduce, decoder.vocab
        self._top_k = max((router.top_k for router in find(Router, decoder)), default=0)
        self._cache_format = FLOAT32 if program.dtype == torch.float32 else SHORT_PAIRS
        self._adapters: dict[int, Bytes] = {}
        self._low_ranks = np.zeros((1, 1 + sum(map(len, program.sites.values())), 4), np.int64)

    @property
    def program(self) -> Program:
        return self._program

    def cache_layout(self, eight_bit: bool = False) -> CacheLayout:
        cache_format, caches = BYTE_PAIRS if eight_bit else self._cache_format, self._program.caches.values()
        layers = ((window, heads * block_bytes(cache_format, dim) // BLOCK_SIZE) for window, heads, dim in caches)
        return CacheLayout.of(layers, 4 * self._program.slot_floats)

    def cache_tensors(self, kind: Kind) -> list[torch.Tensor]:
        if kind is Kind.STATE and self._program.slot_floats:
            return [torch.from_numpy(self._room["states"])]
        kinds = (self._capacity.kind_of(window) for window, _, _ in self._program.caches.values())
        own = (cache for cache, its_kind in zip(self._caches, kinds, strict=True) if its_kind is kind)
        return [torch.from_numpy(cache).transpose(0, 1) for cache in own]

    def set_adapter(self, slot: int, adapter: Adapter) -> None:
        """Put an adapter in a slot, from 1, in place of what it held. An empty one frees the slot."""
        arena, entries = Arena(), np.zeros_like(self._low_ranks[0])
        for linear, term in adapter.items():
            if len(term.a) > products.MAX_RANK:
                raise ValueError(f"its ranks on {linear.parts[0].module} add up to more than {products.MAX_RANK}")
            layout = Floats(FORMATS[term.a.dtype])
            a = arena.add(layout.pack(term.a, gated=False))
            for site in self._program.sites[linear]:
                b = arena.add(layout.pack(term.b[site.outputs], site.gated))
                entries[site.number] = len(term.a), layout.format, a, b
        held = arena.seal()
        entries[:, 2:] += held.ctypes.data
        table = np.pad(self._low_ranks, [(0, max(slot + 1 - len(self._low_ranks), 0)), (0, 0), (0, 0)])
        table[slot] = entries
        self._low_ranks, self._adapters[slot] = table, held

    def allocate(self, capacity: Capacity) -> None:
        program, rows = self._program, capacity.rows
        cache_format = BYTE_PAIRS if capacity.eight_bit else self._cache_format
        self._caches = [
            zeros((heads, capacity.blocks_of(window), block_bytes(cache_format, dim)), np.uint8, sparse=True)
            for window, heads, dim in program.caches.values()
        ]
        self._buffers: dict[str, NDArray[np.float32]] = {}
        self._places = np.zeros((len(program.buffers) + 1, 2), np.int64)
        for name, buffer in program.buffers.items():
            self._make_buffer(name, *(0, buffer.width) if name == "logits" else (rows, row_stride(buffer.width)))
        scratch_bytes = round_up(program.scratch_bytes, 128)
        segments = -(-capacity.context_length // attention.SEGMENT)
        picks = rows * self._top_k
        self._room: dict[str, NDArray[Any]] = {
            "arena": program.arena,
            "kernels": self._kernels,
            "buffers": self._places,
            "caches": np.array([cache.ctypes.data for cache in self._caches], np.int64),
            "states": zeros((capacity.states, program.slot_floats)),
            "scratch": zeros((self._team.size, scratch_bytes), np.uint8),
            "levels": zeros((rows, program.row_bytes), np.uint8),
            "narrow": zeros((rows, products.NARROW_STRIDE)),
            "parts": zeros((attention.SPLIT_ROWS * segments, program.state_floats)),
            "picks": zeros((picks,), np.int32),
            "bands": zeros((1 + 3 * picks,), np.int32),
        }
        self._step = records.filled(
            records.STEP,
            **{name: array.ctypes.data for name, array in self._room.items()},
            cache_format=cache_format,
            blocks=capacity.blocks,
            window_blocks=capacity.window_blocks or capacity.blocks,
            slot_floats=program.slot_floats,
            scratch_bytes=scratch_bytes,
            products=self._low_ranks.shape[1],
        )
        self._capacity = capacity

    def _make_buffer(self, name: str, rows: int, stride: int) -> None:
        buffer = self._program.buffers[name]
        self._buffers[name] = zeros((rows * buffer.per_row, stride))
        self._places[buffer.number] = self._buffers[name].ctypes.data, stride

    def forward(self, batch: PackedBatch) -> torch.Tensor:
        program, limit = self._program, self._capacity
        rows, wanted, longest = len(batch.tokens), len(batch.logit_rows), batch.lengths.max()
        has_room = _has_blocks(limit, batch) and (not program.slot_floats or _has_states(limit, batch))
        if rows > limit.rows or longest > limit.context_length or not has_room:
            raise ValueError(f"the step does not fit {limit}")  # the kernels check no bounds
        for name, (table, scale) in program.tables.items():
            values = look_up(program.arena, table, batch.tokens)
            np.multiply(values, np.float32(scale), out=self._buffers[name][:rows, : values.shape[1]])
        if images := batch.images:
            self._buffers["stream"][images.rows, : images.embeddings.shape[2]] = images.embeddings[0]
        if wanted > len(self._buffers["logits"]):
            self._make_buffer("logits", wanted, program.buffers["logits"].width)
        steps, _arrays = self._steps(batch, longest)  # the steps hold the arrays' addresses
        first, end = 0, program.length if wanted else program.cached
        arguments = run, steps, program.arena, self._kernels, program.instructions
        for stop in program.stops:
            if self._reduce and stop.instruction < end:
                self._team.run(*arguments, first, stop.instruction)
                self._reduce(torch.from_numpy(self._buffers[stop.buffer][: wanted if stop.logit_rows_only else rows]))
                first = stop.instruction
        self._team.run(*arguments, first, end)
        return torch.from_numpy(self._buffers["logits"][:wanted, : self._vocab]).contiguous()

    def _steps(self, batch: PackedBatch, longest: int) -> tuple[NDArray[np.void], list[NDArray[np.int32]]]:
        """The step of all rows, and that of the logit rows."""
        sequences = np.arange(len(batch.lengths)).repeat(batch.row_starts[1:] - batch.row_starts[:-1])
        given = {name: getattr(batch, name) for name in _BATCH_ARRAYS} | {"sequences": sequences}
        given |= {"tables": batch.blocks, "slots": batch.slots[0], "table_starts": batch.table_starts[0]}
        given |= {"window_slots": batch.slots[-1], "window_table_starts": batch.table_starts[-1]}
        if self._program.slot_floats:
            given |= {"state_reads": batch.state_reads, "state_writes": batch.state_writes}
        arrays = [np.ascontiguousarray(array, np.int32) for array in given.values()]
        steps = np.empty(2, records.STEP)
        steps[0] = self._step
        step = steps[0]
        for name, array in zip(given, arrays, strict=True):
            step[name] = array.ctypes.data
        step["longest"], step["sequence_count"] = longest, len(batch.lengths)
        step["low_ranks"] = self._low_ranks.ctypes.data
        step["rope_positions"] = step["last_seen"] = step["positions"]
        if batch.images or batch.rope_positions is not None:
            arrays += _point_at_images(step, batch)
        steps[1] = step
        steps["rows"] = len(batch.tokens), len(batch.logit_rows)
        if spans := [(span.start, span.stop, slot) for span, slot in runs_of(batch)]:
            narrowed = [(*batch.logit_rows.searchsorted([top, end]).tolist(), slot) for top, end, slot in spans]
            for step, each in ((steps[0], spans), (steps[1], narrowed)):
                runs = [(i, min(i + _RUN, end), slot) for top, end, slot in each for i in range(top, end, _RUN)]
                arrays.append(np.array(runs, np.int32))
                step["runs"], step["run_count"] = arrays[-1].ctypes.data, len(runs)
        return steps, arrays


def _point_at_images(step: np.void, batch: PackedBatch) -> list[NDArray[Any]]:
    """Returns the arrays whose addresses the step now holds."""
    arrays: dict[str, NDArray[Any]] = {}
    if batch.rope_positions is not None:
        arrays["rope_positions"], step["rope_stride"] = batch.rope_positions, len(batch.tokens)
    if images := batch.images:
        arrays["features"], arrays["image_places"] = images.embeddings[1:], np.full_like(batch.tokens, -1)
        arrays["image_places"][images.rows] = range(len(images.rows))
        step["feature_layers"], step["image_rows"] = arrays["features"].shape[:2]
        arrays["last_seen"] = batch.positions if images.last_seen is None else images.last_seen
    for name, array in arrays.items():
        arrays[name] = np.ascontiguousarray(array)
        step[name] = arrays[name].ctypes.data
    return list(arrays.values())


def _has_blocks(capacity: Capacity, batch: PackedBatch) -> bool:
    """The window kind's tables come after all the others."""
    if len(batch.table_starts) != 1 + bool(capacity.window_blocks):
        return False
    if not capacity.window_blocks:
        return bool(batch.blocks.max() < capacity.blocks)
    full, windows = np.split(batch.blocks, batch.table_starts[1, :1])
    return bool(full.max() < capacity.blocks and windows.max() < capacity.window_blocks)


def _has_states(capacity: Capacity, batch: PackedBatch) -> bool:
    return all(slots is not None and slots.max() < capacity.states for slots in (batch.state_reads, batch.state_writes))


def _address(name: KernelName) -> int:
    """A kernel is compiled, or loaded from the cache, when it is first asked for."""
    return (name.compiled if isinstance(name, Operation) else kernels_of(name[0])[name[1]]).address
