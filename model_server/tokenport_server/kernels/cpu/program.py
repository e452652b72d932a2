"""A step as a flat program of operations. Each is a kernel and its record, and is compiled when a model needs it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pkgutil import resolve_name
from typing import Any

import numpy as np
from numba import from_dtype, types

from tokenport_server.kernels.cpu.compiler import Pointer, Record, compile_apart, entry, kernel
from tokenport_server.kernels.cpu.records import INSTRUCTION, STEP
from tokenport_server.kernels.cpu.team import member_type, phase
from tokenport_server.kernels.cpu.vectors import floats, indirect, longs, record_at

_step_type = from_dtype(STEP)
_instruction_at, _INSTRUCTION_BYTES = record_at(INSTRUCTION), INSTRUCTION.itemsize
_call = indirect(member_type, _step_type, types.int64, types.int64)


@dataclass(frozen=True)
class Operation:
    """`function(member, step, record, row)`. One that is `by_row` does that row. Any other opens its own phases."""

    function: Callable[..., None]
    record: "np.dtype[np.void]"
    by_row: bool

    @cached_property
    def compiled(self) -> Any:
        return compile_apart(self.function, types.void(member_type, _step_type, from_dtype(self.record), types.int64))

    def __reduce__(self) -> tuple[Any, ...]:
        """It has taken its function's name, by which it is pickled."""
        return resolve_name, (f"{self.function.__module__}:{self.function.__name__}",)


def operation(record: "np.dtype[np.void]", *, by_row: bool = False) -> Callable[[Callable[..., None]], Operation]:
    return lambda function: Operation(function, record, by_row)


@entry
def run(member: Record, steps: Record, arena: Any, kernels: Any, program: int, first: int, end: int) -> None:
    """Run some instructions. `steps` has all rows, and then the logit rows. A late thread keeps the arrays alive."""
    start = np.int64(arena.ctypes.data)
    while first < end:
        leader = _instruction_at(start + program + first * _INSTRUCTION_BYTES)
        step = steps[leader.logit_rows_only]
        if leader.by_row:
            for row in phase(member, step.rows):
                for index in range(first, first + leader.by_row):
                    each = _instruction_at(start + program + index * _INSTRUCTION_BYTES)
                    _call(kernels[each.kernel], member, step, start + each.record, row)
        else:
            _call(kernels[leader.kernel], member, step, start + leader.record, 0)
        first += max(leader.by_row, 1)


@kernel
def row_of(step: Record, buffer: int, row: int) -> Pointer:
    place = longs(step.buffers + 16 * buffer)
    return floats(place[0]) + row * place[1]
