"""The fused decoder on a CPU: it packs the weights, owns the buffers, and hands each step to the kernels."""

from collections.abc import Callable
from types import SimpleNamespace

import numpy as np
import torch

from tokenport_server.decoder.contract import Capacity
from tokenport_server.decoder.description import Attention, Decoder, Half, Mlp, Norm, Rope
from tokenport_server.decoder.low_rank import runs_of
from tokenport_server.decoder.reader import Adapter, Reader
from tokenport_server.engine.blocks import BLOCK_SIZE
from tokenport_server.kernels.batch import PackedBatch
from tokenport_server.kernels.cpu import attention, compiler, products, records
from tokenport_server.kernels.cpu.decoder import run_halves
from tokenport_server.kernels.cpu.levels import level_stride
from tokenport_server.kernels.cpu.memory import Arena, round_up, row_stride
from tokenport_server.kernels.cpu.packing import Table, pack, pack_floats
from tokenport_server.kernels.cpu.strips import FLOAT16, FLOAT32, STRIP
from tokenport_server.kernels.cpu.team import Team
from tokenport_server.kernels.quantized import Quantized

_NORMS = ("attention_norm", "query_norm", "key_norm", "mlp_norm")
_BATCH_ARRAYS = ("positions", "slots", "row_starts", "block_tables", "logit_rows")
LINEARS = ("qkv", "out", "gate_up", "down")


def _llama_layers(decoder: Decoder) -> list[tuple[Half, Attention, Half, Mlp]]:
    layers = []
    for halves in filter(None, decoder.layers):
        match halves:
            case Half(Norm(), Attention(rope=Rope()) as attention) as first, Half(Norm(), Mlp() as mlp) as second:
                layers.append((first, attention, second, mlp))
            case _:
                raise NotImplementedError("its layers are not shaped like Llama's")
    return layers


class CpuDecoder:
    """Weights keep their size, and sums end in float32. The cache is float16, unless the model is float32.

    With `reduce`, the weights are one shard: it sums each half-layer's output over the shards, in place.
    """

    def __init__(
        self, decoder: Decoder, reader: Reader, threads: int, reduce: Callable[[torch.Tensor], None] | None = None
    ) -> None:
        if not compiler.SUPPORTED:
            raise RuntimeError("the CPU kernels need AVX2 or a 64-bit Arm processor")
        layers = _llama_layers(decoder)
        first = layers[0][1]
        self._linears = [dict(zip(LINEARS, (a.qkv, a.out, m.gate_up, m.down), strict=True)) for _, a, _, m in layers]
        shape = self._shape = SimpleNamespace(
            hidden=decoder.hidden,
            vocab=decoder.vocab,
            intermediate=layers[0][3].down.inputs,
            heads=first.heads,
            kv_heads=first.kv_heads,
            head_dim=first.head_dim,
            windows=[layer[1].window for layer in layers],
        )
        self._team, self._reduce = Team(threads), reduce
        self._weights = Arena()
        self._adapters: dict[int, Arena] = {}
        self._low_ranks = np.zeros((len(shape.windows), len(LINEARS), 0, 4), np.int64)
        self._rope = torch.tensor(first.rope.frequencies), first.rope.scale
        self._cache_type = np.dtype(np.float32 if reader.dtype == torch.float32 else np.float16)
        self._padded_dim = round_up(shape.head_dim, STRIP)
        self._layers = np.zeros(len(shape.windows), records.LAYER)
        for record, linears, (one, a, two, _) in zip(self._layers, self._linears, layers, strict=True):
            for name, norm in zip(_NORMS, (one.norm, a.query_norm, a.key_norm, two.norm), strict=True):
                record[name] = self._weights.floats(reader.vector(norm.weight)) if norm else 0
            for name, linear in linears.items():
                matrix = reader.matrix(linear)
                record[name] = pack(self._weights, matrix.weight, matrix.bias, gated=name == "gate_up")
        head = reader.matrix(decoder.head).weight
        self._model = records.filled(
            records.SHAPE,
            hidden=shape.hidden,
            kv_heads=shape.kv_heads,
            group=shape.heads // shape.kv_heads,
            head_dim=shape.head_dim,
            padded_dim=self._padded_dim,
            layers=len(self._layers),
            final_norm=self._weights.floats(reader.vector(decoder.final_norm.weight)),
            epsilon=decoder.final_norm.epsilon,
            head=pack(self._weights, head),
        )
        self._embedding: Table | torch.Tensor | Quantized
        if decoder.embedding == decoder.head and isinstance(head, torch.Tensor):
            self._embedding = Table(self._weights, self._model["head"], head.dtype)
        else:
            self._embedding = reader.matrix(decoder.embedding).weight

    @property
    def kv_bytes_per_token(self) -> int:
        return len(self._layers) * 2 * self._shape.kv_heads * self._padded_dim * self._cache_type.itemsize

    def set_adapter(self, slot: int, adapter: Adapter) -> None:
        """Put an adapter in a slot, from 1, in place of what it held. An empty one frees the slot."""
        table = np.pad(self._low_ranks, [(0, 0), (0, 0), (0, max(slot + 1 - self._low_ranks.shape[2], 0)), (0, 0)])
        table[:, :, slot] = 0
        arena = Arena()
        for layer, linears in enumerate(self._linears):
            for name, term in ((name, adapter[linear]) for name, linear in linears.items() if linear in adapter):
                if len(term.a) > products.MAX_RANK:
                    raise ValueError(f"its ranks on {name} add up to more than {products.MAX_RANK}")
                a, b = pack_floats(arena, term.a), pack_floats(arena, term.b, gated=name == "gate_up")
                table[layer, LINEARS.index(name), slot] = len(term.a), a["format"], a["address"], b["address"]
        self._low_ranks, self._adapters[slot] = table, arena
        self._layers = self._layers.copy()  # a late thread may still be reading the last step's
        for index, name in enumerate(LINEARS):
            self._layers[name]["low_ranks"] = [entries.ctypes.data for entries in table[:, index]]

    def allocate(self, capacity: Capacity) -> None:
        shape, arena = self._shape, Arena()
        caches = self._layers["cache"]
        caches["format"] = FLOAT32 if self._cache_type == np.float32 else FLOAT16
        caches["blocks"], caches["window"] = capacity.blocks, shape.windows
        cache_shape = (len(self._layers), shape.kv_heads, capacity.blocks, 2, BLOCK_SIZE, self._padded_dim)
        caches["address"] = [cache.ctypes.data for cache in arena.zeros(cache_shape, self._cache_type)]

        frequencies, scale = self._rope
        angles = torch.arange(capacity.context_length)[:, None].float() * frequencies.float()
        self._model["rope"] = arena.floats(torch.cat([angles.cos(), angles.sin()], 1) * scale)

        stride = row_stride(max(shape.hidden, shape.heads * shape.head_dim))
        wide_stride = row_stride(max(shape.intermediate, (shape.heads + 2 * shape.kv_heads) * shape.head_dim))
        level_bytes = level_stride(max(stride, wide_stride))
        scratch = max(attention.scratch_floats(shape.heads // shape.kv_heads, self._padded_dim), products.BAND * STRIP)
        segments = -(-capacity.context_length // attention.SEGMENT)
        sizes = dict.fromkeys(("residual", "update", "normed", "attended"), (capacity.rows, stride)) | {
            "wide": (capacity.rows, wide_stride),
            "levels": (capacity.rows, level_bytes // 4),
            "narrow": (capacity.rows, products.NARROW_STRIDE),
            "queries": (capacity.rows, shape.heads * shape.head_dim),
            "parts": (attention.SPLIT_ROWS * shape.heads * segments, self._padded_dim + attention.STATE_EXTRA),
            "scratch": (self._team.size, scratch),
        }
        arrays = {name: arena.zeros(size) for name, size in sizes.items()}
        self._work = records.filled(
            records.WORK,
            **{name: array.ctypes.data for name, array in arrays.items()},
            stride=stride,
            wide_stride=wide_stride,
            level_stride=level_bytes,
            scratch_floats=scratch,
        )
        self._capacity = capacity
        self._buffers, self._residual, self._update = arena, arrays["residual"], arrays["update"]
        self._logits = torch.empty(0, int(self._model["head"]["strips"]) * STRIP)

    def forward(self, batch: PackedBatch) -> torch.Tensor:
        rows, wanted, longest = len(batch.tokens), len(batch.logit_rows), batch.lengths.max()
        limit = self._capacity
        if rows > limit.rows or longest > limit.context_length or batch.block_tables.max() >= limit.blocks:
            raise ValueError(f"the step does not fit {limit}")  # the kernels check no bounds
        self._residual[:rows] = self._update[:rows] = 0
        self._residual[:rows, : self._shape.hidden] = self._embedding[torch.from_numpy(batch.tokens)].float().numpy()
        if wanted > len(self._logits):
            self._logits = torch.empty(wanted, self._logits.shape[1])
        sequences = np.arange(len(batch.lengths)).repeat(batch.row_starts[1:] - batch.row_starts[:-1])
        runs = [(span.start, span.stop, slot) for span, slot in runs_of(batch)]
        given = {name: getattr(batch, name) for name in _BATCH_ARRAYS} | {"sequences": sequences, "runs": runs}
        arrays = {name: np.ascontiguousarray(array, np.int32) for name, array in given.items()}
        step = records.filled(
            records.STEP,
            **{name: array.ctypes.data for name, array in arrays.items()},
            rows=rows,
            table_width=batch.block_tables.shape[1],
            longest=longest,
            logit_count=wanted,
            run_count=len(runs),
            logits=self._logits.data_ptr(),
        )
        first, head = 0, 2 * len(self._layers)
        while self._reduce and first < head:
            self._team.run(run_halves, self._model, self._layers, step, self._work, first, first)
            self._reduce(torch.from_numpy(self._update[:rows]))
            first += 1
        self._team.run(run_halves, self._model, self._layers, step, self._work, first, head)
        return self._logits[:wanted, : self._shape.vocab].contiguous()
