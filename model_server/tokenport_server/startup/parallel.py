"""The fused decoder over several processes. This one is the first rank: it starts the others, and fails with them."""

import contextlib
import logging
import os
import pickle
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NoReturn

import torch
import torch.distributed

from tokenport_server.decoder.contract import CacheLayout, Capacity
from tokenport_server.decoder.description import Attention, Convolution, Decoder, DeltaNet, find
from tokenport_server.decoder.reader import Reader
from tokenport_server.decoder.shard import shard
from tokenport_server.engine.blocks import Kind
from tokenport_server.errors import StartupError
from tokenport_server.fallback.checkpoint import Checkpoint
from tokenport_server.kernels.batch import PackedBatch
from tokenport_server.options import EngineOptions
from tokenport_server.startup.link import Link
from tokenport_server.startup.loaded import make_decoder
from tokenport_server.startup.plan import Plan
from tokenport_server.weights.lora import LowRank
from tokenport_server.weights.quantized.quantization import Quantization
from tokenport_server.weights.source import Source

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Orders:
    """What the first rank has decided for one rank."""

    rank: int
    trial: Decoder
    whole: Decoder
    device: torch.device
    dtype: torch.dtype
    threads: int
    repeatable: bool


class Rank:
    """Every rank gets the same calls in the same order. It runs the check's trial until `end_trial`."""

    def __init__(self, source: Source, quantization: Quantization | None, orders: Orders, link: Link) -> None:
        device, dtype, threads = orders.device, orders.dtype, orders.threads
        if device.type == "cuda":
            torch.cuda.set_device(device)
        self._running, _ = make_decoder(
            orders.trial, Reader(source, device, dtype), threads, link.reduce, orders.repeatable
        )
        reader = Reader(source, device, dtype, quantization)
        self.whole, self.set_adapter = make_decoder(orders.whole, reader, threads, link.reduce, orders.repeatable)

    def end_trial(self) -> None:
        self._running = self.whole

    def allocate(self, capacity: Capacity) -> None:
        self._running.allocate(capacity)

    def forward(self, batch: PackedBatch) -> torch.Tensor:
        return self._running.forward(batch)


def start_ranks(
    plan: Plan, checkpoint: Checkpoint, options: EngineOptions, device: torch.device, dtype: torch.dtype, threads: int
) -> "ParallelDecoder":
    ranks = options.tensor_parallel
    orders = [
        Orders(
            rank,
            shard(plan.trial, rank, ranks),
            shard(plan.whole, rank, ranks),
            place,
            dtype,
            threads // ranks or 1,
            options.repeatable,
        )
        for rank, place in enumerate(_devices(device, ranks))
    ]
    link = Link(0, ranks)
    followers = _Followers(options, orders[1:], link.port)
    try:
        torch.set_num_threads(orders[0].threads)
        first = Rank(plan.source, checkpoint.quantization, orders[0], link)
        for rank in range(1, ranks):
            link.wait_for(rank)
        link.join(device, plan.whole.hidden)
    except BaseException:
        followers.close()
        raise
    # A GPU holds only its own rank's cache, and the first has the largest. On a CPU all share one memory.
    counted = orders if device.type == "cpu" else orders[:1]
    return ParallelDecoder(first, followers, [own.whole for own in counted])


def joint_layout(first: CacheLayout, shards: list[Decoder]) -> CacheLayout:
    """Of some ranks together, from the first one's. Each kind of cache is split in its own proportions."""
    sizes = first.full_bytes, first.window_bytes, first.state_bytes
    counts = zip(*map(_cached_numbers, shards), strict=True)
    full, window, state = (size and size * sum(own) // own[0] for size, own in zip(sizes, counts, strict=True))
    return CacheLayout(full, window, first.window, state)


def _cached_numbers(decoder: Decoder) -> tuple[int, int, int]:
    """By kind: a token's keys in the full layers and in those with a window, and a state."""
    storing = (each for each in find(Attention, decoder) if not each.borrows)
    keys = CacheLayout.of((each.window, each.kv_heads * each.head_dim) for each in storing)
    histories = sum(each.channels * (each.width - 1) for each in find(Convolution, decoder))
    matrices = sum(each.value_heads * each.key_dim * each.value_dim for each in find(DeltaNet, decoder))
    return keys.full_bytes, keys.window_bytes, histories + matrices


def _devices(first: torch.device, ranks: int) -> list[torch.device]:
    if first.type == "mps" or not torch.distributed.is_available():
        raise StartupError("--tensor-parallel needs torch.distributed, on NVIDIA GPUs or with --device cpu.")
    if first.type == "cpu":
        return [first] * ranks
    if not torch.distributed.is_nccl_available():
        raise StartupError("--tensor-parallel on GPUs needs NCCL, which this torch lacks. Give --device-map auto.")
    if (present := torch.cuda.device_count() - first.index) < ranks:
        raise StartupError(f"--tensor-parallel is {ranks}, but torch sees only {present} GPUs from {first} on.")
    return [torch.device("cuda", first.index + rank) for rank in range(ranks)]


class _Followers:
    """The other ranks' processes. Calls go to them by pipe, so that none spins in a collective while idle."""

    def __init__(self, options: EngineOptions, orders: list[Orders], port: int) -> None:
        self._closed = False
        command = [sys.executable, "-P", "-m", "tokenport_server.startup.follower"]
        self._processes = [subprocess.Popen(command, stdin=subprocess.PIPE) for _ in orders]
        for process, own in zip(self._processes, orders, strict=True):
            threading.Thread(target=self._watch, args=(process, own.rank), daemon=True).start()
            _write(process, pickle.dumps((options, own, port)))

    def call(self, method: str, *arguments: object) -> None:
        message = pickle.dumps((method, arguments))
        for process in self._processes:
            _write(process, message)

    def close(self) -> None:
        self._closed = True
        for process in self._processes:
            process.kill()

    def _watch(self, process: subprocess.Popen[bytes], rank: int) -> None:
        status = process.wait()
        if not self._closed:
            _fail(f"Rank {rank} exited with status {status}")


def _write(process: subprocess.Popen[bytes], message: bytes) -> None:
    assert process.stdin
    with contextlib.suppress(OSError):  # a dead rank is its watcher's to report
        pickle.dump(message, process.stdin)
        process.stdin.flush()


def _fail(cause: str) -> NoReturn:
    """From any thread, even while the engine's own waits in a collective. The other ranks end when this one does."""
    _log.error(f"{cause}, so the engine stops.")
    os._exit(1)


class ParallelDecoder:
    """A `PagedModel`."""

    def __init__(self, first: Rank, followers: _Followers, counted: list[Decoder]) -> None:
        """`counted` has the shards whose caches share the first rank's memory, from its own on."""
        self._first, self._followers, self._counted = first, followers, counted
        weakref.finalize(self, followers.close)

    def cache_layout(self, eight_bit: bool = False) -> CacheLayout:
        return joint_layout(self._first.whole.cache_layout(eight_bit), self._counted)

    def cache_tensors(self, kind: Kind) -> list[torch.Tensor]:
        raise NotImplementedError("each rank has a part of the cache, so there are no lower tiers")

    def end_trial(self) -> None:
        self._followers.call("end_trial")
        self._first.end_trial()

    def allocate(self, capacity: Capacity) -> None:
        self._followers.call("allocate", capacity)
        self._first.allocate(capacity)

    def set_adapter(self, slot: int, terms: Mapping[str, LowRank]) -> None:
        self._first.set_adapter(slot, terms)  # first, so that one that it refuses reaches no other rank
        self._followers.call("set_adapter", slot, terms)

    def forward(self, batch: PackedBatch) -> torch.Tensor:
        self._followers.call("forward", batch)
        try:
            return self._first.forward(batch)
        except Exception as error:  # the others are somewhere in this step, so it cannot be run again
            _fail(f"A step failed on the first rank ({error})")
