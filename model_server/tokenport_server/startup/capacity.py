"""How much an engine takes on: its context length, its KV cache and the size of a step."""

import logging

from tokenport_server.decoder.contract import CacheLayout, Capacity
from tokenport_server.engine.blocks import BLOCK_SIZE, blocks_for
from tokenport_server.engine.cache import window_blocks_needed
from tokenport_server.errors import MemoryShortage, StartupError
from tokenport_server.hardware import format_bytes
from tokenport_server.options import EngineOptions

_log = logging.getLogger(__name__)

_GIB = 2**30
_DEFAULT_CONTEXT = 4096  # for an architecture with no limit of its own
_SNAPSHOTS = 32  # state slots for the prefix cache, beside those that running sequences leave free
_SPARE_BLOCKS = 32  # at most, beyond a CPU's one context, so that short requests run while a prompt fills that
_FEWEST_STATES = 4  # slot 0, one sequence's two, and a snapshot


def choose_context(asked: int | None, max_positions: int | None) -> int:
    if asked and max_positions and asked > max_positions:
        raise StartupError(f"--context-length is {asked:,}, but this model takes at most {max_positions:,} tokens.")
    return asked or max_positions or _DEFAULT_CONTEXT


def logit_bytes(vocab_size: int) -> int:
    """What a sequence takes in a step: its logits as the head gives them, widened, scored and filtered."""
    return 4 * 4 * vocab_size


def plan_capacity(
    options: EngineOptions,
    context: int,
    layout: CacheLayout,
    free_bytes: int,
    *,
    gpu: bool,
    sequence_bytes: int = 0,
    spare_rows: int = 0,
) -> Capacity:
    """`free_bytes` is what the weights have left, and `gpu` says that it is a card's own memory.

    `sequence_bytes` is what a running sequence holds outside the cache. `spare_rows` is as in `Limits`.
    """
    rows = options.step_tokens or (256 if not gpu else 8192 if free_bytes >= 16 * _GIB else 2048)
    # Where there are no keys and values, the sequences may take the cache's share too.
    room = free_bytes // (4 if layout.token_bytes else 2) // max(sequence_bytes, 1)
    sequences = min(options.max_sequences or max(min(256 if gpu else 64, room), 1), rows)
    if (held := sequences * sequence_bytes) > free_bytes:
        raise MemoryShortage(
            f"Too little memory: {sequences:,} sequences take {format_bytes(held)} beside the KV cache, and the "
            f"weights leave {format_bytes(free_bytes)} free. Lower --max-sequences, or free some."
        )
    free_bytes, rows = free_bytes - held, rows + spare_rows
    # A step reads one state and writes another. A GPU's next step begins before that one is recorded.
    states = 1 + (3 if gpu else 2) * sequences + _SNAPSHOTS if layout.state_bytes else 0
    context_blocks, block_bytes = blocks_for(context), layout.token_bytes * BLOCK_SIZE
    useful_blocks = sequences * context_blocks
    wanted = (useful_blocks if gpu else context_blocks) * block_bytes + states * layout.state_bytes
    budget = _budget(options, free_bytes, wanted, gpu=gpu)

    least = block_bytes + min(states, _FEWEST_STATES) * layout.state_bytes
    if budget < least:
        raise (MemoryShortage if options.kv_cache_bytes is None else StartupError)(
            f"Too little memory for the KV cache, which needs at least {format_bytes(least)}. "
            "Raise --kv-cache-size, or free some memory."
        )
    left = budget
    if states:
        share = max(budget // 2, budget - context_blocks * block_bytes)
        states = max(min(states, share // layout.state_bytes), _FEWEST_STATES)
        left -= states * layout.state_bytes
        sequences = min(sequences, (states - 1 - min(_SNAPSHOTS, states // 4)) // 2)
        if sequences < (options.max_sequences or 0):
            _log.warning(f"At most {sequences:,} sequences run at once, for lack of states. Raise --kv-cache-size.")

    # Without keys and values, blocks cost nothing.
    blocks, window_blocks = left // block_bytes if block_bytes else useful_blocks, 0
    if 0 < layout.window < context:
        window_blocks = _window_blocks(layout, left, context, sequences, rows, firm=bool(options.context_length))
    if window_blocks:
        left -= window_blocks * layout.window_bytes * BLOCK_SIZE
        blocks = left // (layout.full_bytes * BLOCK_SIZE) if layout.full_bytes else useful_blocks
    if blocks < context_blocks:
        _log.warning(
            f"The context length is lowered from {context:,} to {blocks * BLOCK_SIZE:,} tokens, all that a KV cache of "
            f"{format_bytes(budget)} holds. --kv-cache-size sets its size."
        )
        context, context_blocks = blocks * BLOCK_SIZE, blocks
    if not gpu and options.kv_cache_bytes is None:
        blocks = max(blocks, context_blocks + min(context_blocks // 8, _SPARE_BLOCKS))
    return Capacity(blocks, context, sequences, rows, window_blocks, states, bool(options.kv_cache_dtype))


def _budget(options: EngineOptions, free_bytes: int, wanted: int, *, gpu: bool) -> int:
    """The cache's bytes. Unless they are given, they are no more than are `wanted`."""
    if options.kv_cache_bytes is None or not wanted:
        for_steps = min(max(free_bytes // 10, 3 * _GIB), free_bytes // 2)  # activations and graphs
        return min(free_bytes - for_steps if gpu else free_bytes // 4, wanted)
    if options.kv_cache_bytes > free_bytes:
        raise MemoryShortage(
            f"Too little memory: --kv-cache-size is {format_bytes(options.kv_cache_bytes)}, "
            f"and the weights and sequences leave {format_bytes(free_bytes)} free. Lower it, or free some."
        )
    return options.kv_cache_bytes


def _window_blocks(layout: CacheLayout, budget: int, context: int, sequences: int, rows: int, *, firm: bool) -> int:
    """The window kind's blocks, or 0 if it would gain nothing from a pool of its own.

    Many short sequences need as many of them as of full blocks, and a long one needs few. So they get half of the
    budget, or down to a quarter if the context needs it, or down to one sequence's needs if that length is `firm`.
    """
    block_bytes, fewest = layout.window_bytes * BLOCK_SIZE, window_blocks_needed(layout.window, rows)
    if not layout.full_bytes:
        return budget // block_bytes if budget // block_bytes >= fewest else 0
    beside_context = budget - blocks_for(context) * layout.full_bytes * BLOCK_SIZE
    share = min(max(beside_context, 0 if firm else budget // 4), budget // 2)
    # A full batch, a prompt that is being read, and an eighth of the budget for the prefix cache.
    most = sequences * (blocks_for(layout.window) + 2) + blocks_for(rows) + budget // 8 // block_bytes
    blocks = max(min(share // block_bytes, most), fewest)
    return blocks if blocks < budget // (layout.token_bytes * BLOCK_SIZE) else 0
