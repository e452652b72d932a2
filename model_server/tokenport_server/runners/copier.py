"""Copies blocks and state slots between a model's cache and the host, for the lower tiers."""

from collections.abc import Callable

import numpy as np
import torch

from tokenport_server.decoder.contract import PagedModel
from tokenport_server.engine.blocks import Kind
from tokenport_server.kernels.device_batch import upload


class CacheCopier:
    """A `Copier`, for a model whose cache is allocated. A block's bytes are its part of each tensor in turn."""

    def __init__(self, model: PagedModel, device: torch.device) -> None:
        self._device = device
        tensors = {kind: [each.view(torch.uint8) for each in model.cache_tensors(kind)] for kind in Kind}
        # torch indexes one element at a time, so the widest integers are the fastest.
        steps = [step for own in tensors.values() for each in own for step in _steps(each)]
        self._word = torch.uint8 if any(step % 8 for step in steps) else torch.int64
        self._tensors = {kind: [each.view(self._word) for each in own] for kind, own in tensors.items()}
        self._sizes = {kind: [each[0].numel() for each in own] for kind, own in self._tensors.items()}
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def size(self, kind: Kind) -> int:
        return sum(self._sizes[kind]) * self._word.itemsize

    @torch.inference_mode()
    def read(self, kind: Kind, blocks: list[int]) -> Callable[[], list[memoryview]]:
        rows = torch.empty(len(blocks), self.size(kind), dtype=torch.uint8, device=self._device)
        index = upload(np.array(blocks), self._device)
        for tensor, part in self._parts(kind, rows):
            part.copy_(tensor.index_select(0, index))
        copied = None
        if self._stream:  # the next step need not wait for the bus
            self._stream.wait_stream(torch.cuda.current_stream())
            rows.record_stream(self._stream)
            with torch.cuda.stream(self._stream):
                rows = rows.to("cpu", non_blocking=True)
            copied = self._stream.record_event()
        else:
            rows = rows.cpu()

        def contents() -> list[memoryview]:
            if copied:
                copied.synchronize()
            return [row.data for row in rows.numpy()]

        return contents

    @torch.inference_mode()
    def write(self, kind: Kind, blocks: list[int], contents: list[memoryview]) -> None:
        rows = upload(np.stack([np.frombuffer(content, np.uint8) for content in contents]), self._device)
        index = upload(np.array(blocks), self._device)
        for tensor, part in self._parts(kind, rows):
            tensor[index] = part

    def _parts(self, kind: Kind, rows: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each tensor of the cache, and its share of some blocks' bytes in its own shape."""
        parts = rows.view(self._word).split(self._sizes[kind], dim=1) if self._sizes[kind] else ()
        tensors = self._tensors[kind]
        return [(each, part.unflatten(1, each.shape[1:])) for each, part in zip(tensors, parts, strict=True)]


def _steps(tensor: torch.Tensor) -> tuple[int, ...]:
    """What a wider element's size must divide."""
    return int(tensor.storage_offset()), *tensor.stride()[:-1], tensor.shape[-1]
