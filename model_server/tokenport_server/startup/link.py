"""How ranks find each other and sum their outputs. Nothing listens beyond the loopback interface."""

import os
import socket
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from tokenport_server.errors import MemoryShortage, StartupError

_HOST = "127.0.0.1"
_PATIENCE = timedelta(hours=2)  # only loading is slow, and a dead rank is noticed by other means


class Link:
    """The first rank makes one with no port, and the others are given its `port`."""

    def __init__(self, rank: int, ranks: int, port: int = 0) -> None:
        self._rank, self._ranks = rank, ranks
        listener = None
        if not port:  # left to itself, the store would listen on every interface
            server = socket.create_server((_HOST, 0))
            port, listener = server.getsockname()[1], server.detach()
        self.port = port
        self._store = dist.TCPStore(
            _HOST, port, None, rank == 0, _PATIENCE, wait_for_workers=False, master_listen_fd=listener
        )
        self._group: Any = None

    def report(self, failure: str = "", for_memory: bool = False) -> None:
        """Tell the first rank that this one has loaded, or why not."""
        self._store.set(f"rank {self._rank}", f"{for_memory:d}{failure}")

    def wait_for(self, rank: int) -> None:
        """Returns once that rank has loaded. Raises StartupError."""
        report = self._store.get(f"rank {rank}").decode()
        if failure := report[1:]:
            raise (MemoryShortage if report[0] == "1" else StartupError)(f"Rank {rank} cannot load its part. {failure}")

    def join(self, device: torch.device, hidden: int) -> None:
        """Returns when every rank has called it."""
        self._hidden = hidden
        if device.type == "cuda":
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            dist.init_process_group(
                "nccl", store=self._store, rank=self._rank, world_size=self._ranks, device_id=device
            )
            self._group = dist.group.WORLD
            self.reduce(torch.zeros(1, self._hidden, device=device))  # NCCL takes its memory at first use
        else:  # init_process_group would have gloo listen on the address of the host's name
            gloo: Any = dist.ProcessGroupGloo
            options = gloo._Options()
            options._devices, options._threads, options._timeout = [gloo.create_device(hostname=_HOST)], 1, _PATIENCE
            self._group = gloo(self._store, self._rank, self._ranks, options)

    def reduce(self, partial: torch.Tensor) -> None:
        """Sum over the ranks, in place. The CPU decoder pads its rows, and not equally on all ranks."""
        rows = partial[:, : self._hidden]
        total = rows.contiguous()
        self._group.allreduce([total]).wait()
        if total is not rows:
            rows.copy_(total)
