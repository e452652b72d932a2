"""BERT's layers on a CPU, as a program for the fused decoder's kernels. Rows come in as embeddings and leave as states.

A text is read as an image is, with every token seeing the last. Nothing outlasts a step, so all layers share one cache.
"""

from dataclasses import astuple
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tokenport_server.decoder.contract import Capacity
from tokenport_server.decoder.cpu import CpuDecoder
from tokenport_server.decoder.cpu_program import Builder, Program
from tokenport_server.decoder.description import Attention, Decoder, Norm
from tokenport_server.decoder.families.builder import Modules, Options
from tokenport_server.decoder.reader import Reader
from tokenport_server.engine.blocks import BLOCK_SIZE
from tokenport_server.kernels.batch import ImageRows, Ints, PackedBatch
from tokenport_server.kernels.cpu import encoder, rows

_PROJECTIONS = ("query", "key", "value")


class CpuEncoder:
    """The reader has the tensors of transformers' BertEncoder, by their names there."""

    def __init__(self, config: Any, reader: Reader, threads: int) -> None:
        size = config.hidden_size
        ends = Modules(Options(config), "", 0).linear("", size, size)  # no table and no head: this only gives a width
        outline = Decoder(embedding=ends, layers=(), final_norm=Norm(None, 0, size), head=ends)
        self._decoder = CpuDecoder(outline, _BertBuilder(outline, reader).build_layers(config), threads)
        self._room = Capacity(0, 0, 0, 0)

    def forward(self, embeddings: NDArray[np.float32], lengths: Ints, first_only: bool) -> Tensor:
        """Texts lie end to end. The result, of all rows or of each text's first, lasts until the next call."""
        count = len(embeddings)
        starts, blocks = (np.append(0, np.cumsum(sizes)) for sizes in (lengths, -(-lengths // BLOCK_SIZE)))
        self._make_room(Capacity(int(blocks[-1]), int(lengths.max()), len(lengths), count))
        every = np.arange(count, dtype=np.int32)
        positions = every - starts[:-1].repeat(lengths)
        batch = PackedBatch(
            tokens=np.zeros(count, np.int32),
            positions=positions,
            slots=(blocks[:-1].repeat(lengths) * BLOCK_SIZE + positions)[None],
            row_starts=starts,
            lengths=lengths,
            blocks=np.arange(blocks[-1]),
            table_starts=blocks[None, :-1],
            logit_rows=starts[:-1] if first_only else every,
            images=ImageRows(every, embeddings[None], last_seen=(lengths - 1).repeat(lengths).astype(np.int32)),
        )
        return self._decoder.forward(batch)

    def _make_room(self, needed: Capacity) -> None:
        sizes = list(zip(astuple(needed)[:4], astuple(self._room)[:4], strict=True))
        if any(size > held for size, held in sizes):
            blocks, length, texts, count = (2 * size if size > held else held for size, held in sizes)
            self._room = Capacity(0, 0, 0, 0)  # in case the memory runs out
            self._decoder.allocate(room := Capacity(blocks, length, texts, count))
            self._room = room


class _BertBuilder(Builder):
    def build_layers(self, config: Any) -> Program:
        size, heads, units = config.hidden_size, config.num_attention_heads, config.intermediate_size
        stream = self._buffer("stream", size)
        for index in range(config.num_hidden_layers):
            layer, last = Modules(Options(config), f"layer.{index}.", 0), index + 1 == config.num_hidden_layers
            qkv = layer.into(*((f"attention.self.{name}", size, "heads") for name in _PROJECTIONS), bias=True)
            out, dim = layer.back("attention.output.dense", size, "heads", bias=True), size // heads
            self._attention(Attention(qkv, out, heads, heads, dim, dim**-0.5, cache=0, both_ways=True), stream)
            self._layer_norm(layer, "attention.output.LayerNorm", "stream")
            if last:
                self._logit_rows_only = True
                self._emit(rows.keep_logit_rows, buffer=stream, width=size)
            wide = self._product(layer.linear("intermediate.dense", units, size, bias=True), stream, "wide")
            self._emit(encoder.gelu, buffer=wide, width=units)
            self._product(layer.linear("output.dense", size, units, bias=True), wide, "update")
            self._layer_norm(layer, "output.LayerNorm", "logits" if last else "stream")
        return self._seal()

    def _layer_norm(self, layer: Modules, name: str, target: str) -> None:
        """Of the stream plus its update."""
        weight, bias = (layer.vector(f"{name}.{end}", layer.hidden) for end in ("weight", "bias"))
        self._emit(
            encoder.layer_norm,
            target=self._buffer(target, layer.hidden),
            base=self._buffer("stream"),
            source=self._buffer("update"),
            bias=self._vector(bias),
            norm=self._norm(Norm(weight, layer.config.layer_norm_eps, layer.hidden)),
        )
