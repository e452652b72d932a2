"""The kernels in Triton, for NVIDIA GPUs from sm_80 on. `select.Kernels` says what each one does.

A model's sizes are compile-time constants and a batch's never are, so each kernel compiles a few times at most.
No kernel has an atomic, and each one's order of sums is fixed when it is compiled. So a row's bits depend on its batch
only through the choice of a kernel and the splitting of its context, which `repeatable` both fixes.
"""

from functools import partial

from tokenport_server.kernels.triton import attention, cache, floors, low_rank, picking, recurrent, routing, rowwise
from tokenport_server.kernels.triton.products import Products


class TritonKernels(Products):
    CAPTURABLE = True

    activate = staticmethod(rowwise.activate)
    add_norm = staticmethod(rowwise.add_norm)
    add_terms = staticmethod(low_rank.add_terms)
    apply_gate = staticmethod(recurrent.apply_gate)
    convolve = staticmethod(recurrent.convolve)
    delta_rule = staticmethod(recurrent.delta_rule)
    group = staticmethod(low_rank.group)
    least_kept = staticmethod(floors.least_kept)
    mean_squares = staticmethod(rowwise.mean_squares)
    pick = staticmethod(picking.pick)
    rope_store = staticmethod(cache.rope_store)
    route = staticmethod(routing.route)
    store = staticmethod(cache.store)

    def __init__(self, repeatable: bool = False) -> None:
        super().__init__(repeatable)
        self.attend = partial(attention.attend, repeatable=repeatable)
