"""Threads that run one kernel together, as a series of phases of independent items.

A phase ends when its items are done, not when every thread has arrived. So a thread that wakes late, or loses its
core to the gateway between items, holds nobody up. Between calls the threads sleep and leave the cores to others.
"""

import sys
import threading
import weakref
from collections.abc import Iterator
from queue import SimpleQueue
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core.imputils import RefType, iternext_impl
from numba.extending import lower_builtin, models, register_model

from tokenport_server.kernels.cpu.compiler import X86, Kernel, Record, kernel
from tokenport_server.kernels.cpu.vectors import I8, I32, I64, at, call, instruction

_LINE = 128  # bytes between words that different threads write
_SPINS = 300  # before a waiting thread offers its core to whichever thread it may be waiting for

# One thread's view of a call. `board` is the address of the shared words: the count of items done in all phases,
# then a cursor for each thread's share of the items, as (phase << 32) + items taken.
_MEMBER = np.dtype(
    {
        "names": ["index", "size", "board", "phase", "items", "due", "visited", "held"],
        "formats": [np.int64] * 8,
        "itemsize": _LINE,
    }
)


class Team:
    def __init__(self, size: int) -> None:
        self.size = size
        self._inboxes: list[SimpleQueue[Any]] = [SimpleQueue() for _ in range(size - 1)]
        for index, inbox in enumerate(self._inboxes, 1):
            threading.Thread(target=_work, args=(index, inbox), name=f"kernel-{index}", daemon=True).start()
            weakref.finalize(self, inbox.put, None)

    def run(self, function: Kernel, *arguments: Any) -> None:
        """Call `function(member, *arguments)` on every thread.

        A late thread may still be passing through the finished phases after this returns. So the kernel writes
        only inside items, and outside them it reads only its arguments, which must not change afterwards.
        """
        board = np.zeros((self.size + 1) * _LINE, np.uint8)
        members = np.zeros(self.size, _MEMBER)
        members["index"], members["size"], members["board"] = range(self.size), self.size, board.ctypes.data
        for inbox in self._inboxes:
            inbox.put((function, members, arguments, board))
        function(members[0], *arguments)


def _work(index: int, inbox: "SimpleQueue[Any]") -> None:
    while job := inbox.get():
        function, members, arguments, _board = job
        function(members[index], *arguments)


@instruction(types.int64, types.int64)
def _read(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.load_atomic(at(builder, address, I64), "acquire", 8)


@instruction(types.void, types.int64, types.int64)
def _add(builder: ir.IRBuilder, address: ir.Value, amount: ir.Value) -> None:
    builder.atomic_rmw("add", at(builder, address, I64), amount, "acq_rel")


@instruction(types.boolean, types.int64, types.int64, types.int64)
def _replace(builder: ir.IRBuilder, address: ir.Value, old: ir.Value, new: ir.Value) -> ir.Value:
    return builder.extract_value(builder.cmpxchg(at(builder, address, I64), old, new, "monotonic"), 1)


@instruction(types.void)
def _pause(builder: ir.IRBuilder) -> None:
    if X86:
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())


@instruction(types.void)
def _yield_core(builder: ir.IRBuilder) -> None:
    call(builder, "SwitchToThread" if sys.platform == "win32" else "sched_yield", I32)


class _Items(types.SimpleIteratorType):
    """A member, seen as an iterator that claims the open phase's items."""


register_model(_Items)(models.OpaqueModel)
member_type = from_dtype(_MEMBER)


@instruction(_Items("items", types.int64), member_type)
def _as_items(builder: ir.IRBuilder, member: ir.Value) -> ir.Value:
    return builder.bitcast(member, I8.as_pointer())


@lower_builtin("iternext", _Items)
@iternext_impl(RefType.UNTRACKED)
def _next_item(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value], result: Any) -> None:
    member = builder.bitcast(values[0], context.get_value_type(member_type))
    item = context.compile_internal(builder, _claim, types.int64(member_type), [member])
    result.set_valid(builder.icmp_signed(">=", item, I64(0)))
    result.yield_(item)


@kernel
def phase(member: Record, items: int) -> Iterator[int]:
    """Share out range(items); the loop over them ends once all are done. Every thread opens the same phases."""
    member.phase += 1
    member.items = items
    member.due += items
    member.visited = 0 if items else member.size
    return _as_items(member)


def _claim(member: Record) -> int:
    """The next item to do, or -1 once the whole phase is done.

    A thread takes its own run of items in order, which streams memory, and then helps with the others' runs.
    """
    first = member.phase << 32
    while member.visited < member.size:
        owner = (member.index + member.visited) % member.size
        start, end = member.items * owner // member.size, member.items * (owner + 1) // member.size
        cursor = member.board + (owner + 1) * _LINE
        seen = _read(cursor)
        taken = max(seen - first, 0)
        if start + taken >= end:
            member.visited += 1
        elif _replace(cursor, seen, first + taken + 1):
            member.held += 1
            return start + taken
    if member.held:
        _add(member.board, member.held)
        member.held = 0
    spins = 0
    while _read(member.board) < member.due:
        spins += 1
        if spins < _SPINS:
            _pause()
        else:
            _yield_core()
    return -1
