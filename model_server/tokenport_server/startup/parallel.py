"""The fused decoder over several processes. This one is the first rank: it starts the others, and fails with them."""

import contextlib
import logging
import os
import pickle
import subprocess
import sys
import threading
import weakref
from typing import NoReturn

import torch
import torch.distributed

from tokenport_server.decoder.contract import Capacity
from tokenport_server.decoder.extract import can_fuse, first_layer_only
from tokenport_server.decoder.shard import divide
from tokenport_server.decoder.weights import AdapterWeights
from tokenport_server.errors import StartupError
from tokenport_server.fallback.checkpoint import Checkpoint
from tokenport_server.hardware import choose_dtype
from tokenport_server.kernels.batch import PackedBatch
from tokenport_server.options import EngineOptions
from tokenport_server.startup.link import Link
from tokenport_server.startup.probe import Probe
from tokenport_server.startup.rank import Orders, Rank, map_weights
from tokenport_server.startup.verified import Verified

_log = logging.getLogger(__name__)


def load_parallel(checkpoint: Checkpoint, options: EngineOptions, device: torch.device, threads: int) -> Verified:
    """There is no slower way to fall back to: a model that needs several devices would not fit there."""
    ranks = options.tensor_parallel
    _check_model(checkpoint, options, device)
    shares = divide(checkpoint.config, ranks)
    dtype = choose_dtype(options.dtype, device, checkpoint.dtype, checkpoint.parameters, fused=True)
    orders = [
        Orders(rank, share, place, dtype, max(threads // ranks, 1))
        for rank, (share, place) in enumerate(zip(shares, _devices(device, ranks), strict=True))
    ]
    link = Link(0, ranks)
    followers = _Followers(options, orders[1:], link.port)
    try:
        torch.set_num_threads(orders[0].threads)
        source = map_weights(checkpoint, orders[0])
        with first_layer_only(source):
            probe = Probe(source, checkpoint.max_positions, in_float32=device.type == "cpu")
        first = Rank(source, checkpoint.quantization, orders[0], link)
        for rank in range(1, ranks):
            link.wait_for(rank)
        link.join(device, checkpoint.config.hidden_size)
        # A GPU holds only its own rank's cache, and the first has the largest. On a CPU all share one memory.
        kv_heads = sum(len(share.kv_heads) for share in (shares if device.type == "cpu" else shares[:1]))
        decoder = ParallelDecoder(first, followers, first.kv_bytes_per_token // len(shares[0].kv_heads) * kv_heads)
        probe.check_paged(decoder)
        decoder.end_trial()
    except BaseException:
        followers.close()
        raise
    return Verified("fused", decoder, dtype, probe.vocab_size)


def _check_model(checkpoint: Checkpoint, options: EngineOptions, device: torch.device) -> None:
    quantization = checkpoint.quantization
    if not can_fuse(checkpoint.config):
        cause = f"this {checkpoint.config.model_type} model"
    elif quantization and not quantization.fuses(device):
        cause = f"{quantization.name} weights on {device.type}"
    elif checkpoint.fastest_way != "fused":
        cause = "an adapter that cannot be merged"
    elif options.runner not in (None, "fused") or options.attn_implementation or options.device_map:
        cause = "the --runner, --attn-implementation or --device-map given"
    else:
        return
    raise StartupError(
        f"--tensor-parallel shards the fused decoder, which does not run with {cause}. Give --device-map auto instead."
    )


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

    def __init__(self, first: Rank, followers: _Followers, kv_bytes_per_token: int) -> None:
        self._first, self._followers = first, followers
        self.kv_bytes_per_token = kv_bytes_per_token
        weakref.finalize(self, followers.close)

    def end_trial(self) -> None:
        self._followers.call("end_trial")
        self._first.end_trial()

    def allocate(self, capacity: Capacity) -> None:
        self._followers.call("allocate", capacity)
        self._first.allocate(capacity)

    def set_adapter(self, slot: int, adapter: AdapterWeights) -> None:
        self._first.set_adapter(slot, adapter)  # first, so that one that it refuses reaches no other rank
        self._followers.call("set_adapter", slot, adapter)

    def forward(self, batch: PackedBatch) -> torch.Tensor:
        self._followers.call("forward", batch)
        try:
            return self._first.forward(batch)
        except Exception as error:  # the others are somewhere in this step, so it cannot be run again
            _fail(f"A step failed on the first rank ({error})")
