"""Vector kernels for x86 and Arm, compiled by numba.

Every sum here has one fixed order, so a token gets the same bits in any batch, in any chunking and on any
number of threads. Seeded answers, prefix hits and resumed streams all rest on that: no fast-math.
"""
