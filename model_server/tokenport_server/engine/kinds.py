"""What a layer may keep of the tokens that it has read. Each kind has a pool of its own."""

from enum import IntEnum


class Kind(IntEnum):
    FULL = 0  # blocks of keys and values, for every token
    WINDOW = 1  # the same, for the latest tokens alone
    STATE = 2  # slots, each with the recurrent state after some token
