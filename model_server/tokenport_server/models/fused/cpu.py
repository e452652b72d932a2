"""The fused decoder on a CPU: it packs the weights, owns the buffers, and hands each step to the kernels."""

import numpy as np
import torch

from tokenport_server.engine.blocks import BLOCK_SIZE
from tokenport_server.kernels.batch import PackedBatch
from tokenport_server.kernels.cpu import attention, compiler, decoder, products
from tokenport_server.kernels.cpu.memory import Arena, round_up, row_stride
from tokenport_server.kernels.cpu.strips import FLOAT16, FLOAT32, STRIP
from tokenport_server.kernels.cpu.team import Team
from tokenport_server.models.contract import Capacity
from tokenport_server.models.fused.weights import DecoderWeights, LayerWeights


class CpuDecoder:
    """Weights keep their type and all arithmetic is float32. The cache is float16, unless the weights are float32."""

    def __init__(self, weights: DecoderWeights, threads: int) -> None:
        if not compiler.SUPPORTED:
            raise RuntimeError("the CPU kernels need AVX2 or a 64-bit Arm processor")
        shape = self._shape = weights.shape
        self._team = Team(threads)
        self._weights = Arena()
        self._embedding = weights.embedding.detach().clone()  # a view would keep the checkpoint's file mapped
        self._rope = weights.rope_frequencies, weights.rope_scale
        self._cache_type = np.dtype(np.float32 if weights.embedding.dtype == torch.float32 else np.float16)
        self._padded_dim = round_up(shape.head_dim, STRIP)
        self._layers = np.array([self._pack(layer) for layer in weights.layers], decoder.LAYER)
        self._model = np.zeros(1, decoder.SHAPE)[0]
        self._model["hidden"], self._model["layers"] = shape.hidden, len(self._layers)
        self._model["kv_heads"], self._model["group"] = shape.kv_heads, shape.heads // shape.kv_heads
        self._model["head_dim"], self._model["padded_dim"] = shape.head_dim, self._padded_dim
        self._model["final_norm"], self._model["epsilon"] = self._vector(weights.final_norm), shape.norm_epsilon
        self._model["head"] = products.pack(self._weights, weights.head)

    def _vector(self, values: torch.Tensor | None) -> int:
        return 0 if values is None else self._weights.floats(values.detach().float().numpy())

    def _pack(self, layer: LayerWeights) -> tuple[object, ...]:
        norms = (layer.attention_norm, layer.query_norm, layer.key_norm, layer.mlp_norm)
        matrices = (
            products.pack(self._weights, linear.weight, linear.bias, gated=linear is layer.gate_up)
            for linear in (layer.qkv, layer.out, layer.gate_up, layer.down)
        )
        return (*map(self._vector, norms), *matrices, (0, 0, 0, 0))

    @property
    def kv_bytes_per_token(self) -> int:
        return len(self._layers) * 2 * self._shape.kv_heads * self._padded_dim * self._cache_type.itemsize

    def allocate(self, capacity: Capacity) -> None:
        shape, arena = self._shape, Arena()
        self._buffers = arena
        caches = self._layers["cache"]
        caches["format"] = FLOAT32 if self._cache_type == np.float32 else FLOAT16
        caches["blocks"], caches["window"] = capacity.blocks, shape.windows
        cache_shape = (len(self._layers), shape.kv_heads, capacity.blocks, 2, BLOCK_SIZE, self._padded_dim)
        caches["address"] = [cache.ctypes.data for cache in arena.zeros(cache_shape, self._cache_type)]

        frequencies, scale = self._rope
        angles = torch.arange(capacity.context_length)[:, None].float() * frequencies.float()
        self._model["rope"] = arena.floats((torch.cat([angles.cos(), angles.sin()], 1) * scale).numpy())

        stride = row_stride(max(shape.hidden, shape.heads * shape.head_dim))
        wide_stride = row_stride(max(shape.intermediate, (shape.heads + 2 * shape.kv_heads) * shape.head_dim))
        segments = -(-capacity.context_length // attention.SEGMENT)
        group = shape.heads // shape.kv_heads
        scratch_floats = round_up(max(attention.scratch_floats(group, self._padded_dim), products.BAND * STRIP), 32)
        arrays = {name: arena.zeros((capacity.rows, stride)) for name in ("residual", "update", "normed", "attended")}
        arrays["wide"] = arena.zeros((capacity.rows, wide_stride))
        arrays["queries"] = arena.zeros((capacity.rows, shape.heads, shape.head_dim))
        arrays["parts"] = arena.zeros(
            (attention.SPLIT_ROWS, shape.heads, segments, self._padded_dim + attention.STATE_EXTRA)
        )
        arrays["scratch"] = arena.zeros((self._team.size, scratch_floats))
        self._work = np.zeros(1, decoder.WORK)[0]
        self._work["stride"], self._work["wide_stride"] = stride, wide_stride
        self._work["scratch_floats"] = scratch_floats
        for name, array in arrays.items():
            self._work[name] = array.ctypes.data
        self._residual, self._update = torch.from_numpy(arrays["residual"]), arrays["update"]
        self._logits = torch.empty(0, int(self._model["head"]["strips"]) * STRIP)

    def forward(self, batch: PackedBatch) -> torch.Tensor:
        rows, wanted = len(batch.tokens), len(batch.logit_rows)
        self._residual[:rows] = 0
        self._residual[:rows, : self._shape.hidden] = self._embedding[torch.from_numpy(batch.tokens)]
        self._update[:rows] = 0
        if wanted > len(self._logits):
            self._logits = torch.empty(wanted, self._logits.shape[1])
        sequences = np.repeat(np.arange(len(batch.lengths), dtype=np.int32), np.diff(batch.row_starts))
        arrays = [
            np.ascontiguousarray(array, np.int32)
            for array in (
                batch.positions,
                batch.slots,
                sequences,
                batch.row_starts,
                batch.block_tables,
                batch.logit_rows,
            )
        ]
        *addresses, logit_rows = (array.ctypes.data for array in arrays)
        sizes = batch.block_tables.shape[1], batch.lengths.max(), wanted
        step = np.array([(rows, *addresses, *sizes, logit_rows, self._logits.data_ptr())], decoder.STEP)[0]
        self._team.run(decoder.run_halves, self._model, self._layers, step, self._work, 0, 2 * len(self._layers))
        return self._logits[:wanted, : self._shape.vocab].contiguous()
