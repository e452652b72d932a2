"""What images change in a packed step: some rows' embeddings, what those rows see, and the rope's positions."""

from dataclasses import replace

import numpy as np
import torch

from tokenport_server.engine.messages import PromptImage
from tokenport_server.engine.step import Chunk
from tokenport_server.kernels.batch import ImageRows, Ints, PackedBatch


def with_images(batch: PackedBatch, chunks: list[Chunk]) -> PackedBatch:
    rows, pieces, last_seen, rope_positions = [], [], None, None
    for chunk, first, last in zip(chunks, batch.row_starts.tolist(), batch.row_starts[1:].tolist(), strict=False):
        images, offset = chunk.sequence.request.images, first - chunk.start
        if images and images[0].columns:
            rope_positions = np.tile(batch.positions, (3, 1)) if rope_positions is None else rope_positions
            _place_on_grids(rope_positions[:, first:last], chunk.start, images)
        for image in images if chunk.start < len(chunk.sequence.request.prompt) else ():
            before = 0  # of the image's rows, in its earlier runs
            for start, end in image.runs:
                if (low := max(start, chunk.start)) < (high := min(end, chunk.end)):
                    rows.append(np.arange(low + offset, high + offset, dtype=np.int32))
                    pieces.append(chunk.sequence.embeddings[image.digest][:, before + low - start :][:, : high - low])
                    batch.tokens[rows[-1]] = image.filler
                    if image.both_ways:
                        last_seen = batch.positions.copy() if last_seen is None else last_seen
                        last_seen[rows[-1]] = high - 1
                before += end - start
    if rows:
        embeddings = torch.cat(pieces, dim=1).float().numpy()
        return replace(
            batch, images=ImageRows(np.concatenate(rows), embeddings, last_seen), rope_positions=rope_positions
        )
    return batch if rope_positions is None else replace(batch, rope_positions=rope_positions)


def _place_on_grids(positions: Ints, first: int, images: tuple[PromptImage, ...]) -> None:
    """`positions` is [3, rows], for a sequence's tokens from `first` on: their time, their row and their column.

    An image has one time, and takes up as many positions as its longer side has tokens.
    """
    saved = 0  # positions, by the images before this one
    for image in images:
        ((start, end),) = image.runs
        if (low := max(start, first)) < (high := min(end, first + positions.shape[1])):
            row, column = np.divmod(np.arange(low - start, high - start), image.columns)
            positions[:, low - first : high - first] = start - saved + np.array([0 * row, row, column])
        gain = end - start - max(image.columns, (end - start) // image.columns)
        positions[:, max(end - first, 0) :] -= gain
        saved += gain
