"""The noise of a draw, which the numba, torch and Triton kernels all make alike.

A draw is a race, which is Gumbel-max without its logarithms. Each token waits for a time that is exponentially
distributed, and the one with the most weight for its wait wins. A wait depends only on the token and on the draw's key,
so a draft model that shares the key picks the same token far more often than with one shared uniform.

In unsigned 32-bit arithmetic:

    bits = token * TOKEN_STEP + key * KEY_STEP
    bits = (bits ^ bits >> 16) * FIRST_MIXER
    bits = (bits ^ bits >> 15) * SECOND_MIXER
    wait = -log(1 - min(((bits >> 1) + 0.5) * UNIT, BELOW_ONE))
"""

KEYS = 2**24  # so that a float32 holds one exactly
TOKEN_STEP, KEY_STEP = 0x9E3779B9, 0x2C9277B5
FIRST_MIXER, SECOND_MIXER = 0x7FEB352D, 0x846CA68B
UNIT = 2.0**-31
BELOW_ONE = 1 - 2.0**-24
