"""How much an engine takes on: its context length, its KV cache and the size of a step."""

import logging

from tokenport_server.decoder.contract import Capacity
from tokenport_server.engine.blocks import BLOCK_SIZE
from tokenport_server.errors import MemoryShortage, StartupError
from tokenport_server.hardware import format_bytes
from tokenport_server.options import EngineOptions

_log = logging.getLogger(__name__)

_GIB = 2**30
_DEFAULT_CONTEXT = 4096  # for an architecture with no limit of its own


def choose_context(asked: int | None, max_positions: int | None) -> int:
    if asked and max_positions and asked > max_positions:
        raise StartupError(f"--context-length is {asked:,}, but this model takes at most {max_positions:,} tokens.")
    return asked or max_positions or _DEFAULT_CONTEXT


def logit_bytes(vocab_size: int) -> int:
    """What a sequence takes in a step: its logits as the head gives them, widened, scored and filtered."""
    return 4 * 4 * vocab_size


def plan_capacity(
    options: EngineOptions, context: int, token_bytes: int, free_bytes: int, *, gpu: bool, sequence_bytes: int = 0
) -> Capacity:
    """`free_bytes` is what the weights have left, and `gpu` says that it is a card's own memory.

    `sequence_bytes` is what a running sequence holds beside its keys and values.
    """
    rows = options.step_tokens or (256 if not gpu else 8192 if free_bytes >= 16 * _GIB else 2048)
    # Where there are no keys and values, the sequences may take the cache's share too.
    room = free_bytes // (4 if token_bytes else 2) // max(sequence_bytes, 1)
    sequences = min(options.max_sequences or max(min(256 if gpu else 64, room), 1), rows)
    if (held := sequences * sequence_bytes) > free_bytes:
        raise MemoryShortage(
            f"Too little memory: {sequences:,} sequences take {format_bytes(held)} beside the KV cache, and the "
            f"weights leave {format_bytes(free_bytes)} free. Lower --max-sequences, or free some."
        )
    free_bytes -= held
    context_blocks = -(-context // BLOCK_SIZE)
    block_bytes = token_bytes * BLOCK_SIZE

    if not token_bytes:  # a state-space model: its state does not grow
        blocks = sequences * context_blocks
    elif options.kv_cache_bytes is not None:
        if options.kv_cache_bytes > free_bytes:
            raise MemoryShortage(
                f"Too little memory: --kv-cache-size is {format_bytes(options.kv_cache_bytes)}, "
                f"and the weights and sequences leave {format_bytes(free_bytes)} free. Lower it, or free some."
            )
        blocks = options.kv_cache_bytes // block_bytes
    elif gpu:
        for_steps = min(max(free_bytes // 10, 3 * _GIB), free_bytes // 2)  # activations and graphs
        blocks = min((free_bytes - for_steps) // block_bytes, sequences * context_blocks)
    else:
        blocks = min(free_bytes // 4 // block_bytes, context_blocks)

    if blocks < 1:
        raise (MemoryShortage if options.kv_cache_bytes is None else StartupError)(
            f"Too little memory for the KV cache, which needs at least {format_bytes(block_bytes)}. "
            "Raise --kv-cache-size, or free some memory."
        )
    if blocks < context_blocks:
        _log.warning(
            f"The context length is lowered from {context:,} to {blocks * BLOCK_SIZE:,} tokens, all that a KV cache of "
            f"{format_bytes(blocks * block_bytes)} holds. --kv-cache-size sets its size."
        )
        context = blocks * BLOCK_SIZE
    return Capacity(blocks=blocks, context_length=context, sequences=sequences, rows=rows)
