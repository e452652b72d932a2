"""Steps that nobody asked for, so that a GPU has compiled and loaded its kernels before the first request."""

from tokenport_server.decoder.contract import Capacity
from tokenport_server.engine.blocks import blocks_for
from tokenport_server.engine.messages import Sampling, TokenRequest
from tokenport_server.engine.sequence import Sequence
from tokenport_server.engine.step import Chunk, Runner

_LENGTHS = (1, 2, 40, 1024)  # each side of the sizes at which the kernels change
_SAMPLINGS = (Sampling(temperature=0), Sampling(), Sampling(top_k=40, top_p=0.9, repetition_penalty=1.1))


def warm_up(runner: Runner, capacity: Capacity) -> None:
    """It writes to the first blocks and slots, which the scheduler still counts as empty."""
    for length in _LENGTHS:
        for sampling in _SAMPLINGS:
            _step(runner, capacity, 1, length, sampling)
    # The largest step, so that a lack of memory for it stops the start and not a request.
    _step(runner, capacity, capacity.sequences, capacity.rows // capacity.sequences, _SAMPLINGS[-1])


def _step(runner: Runner, capacity: Capacity, count: int, length: int, sampling: Sampling) -> None:
    """Of `count` equal prompts, which share their blocks."""
    tokens = [0] * min(length, capacity.rows, capacity.context_length)
    request = TokenRequest(prompt=tokens, max_tokens=1, sampling=sampling, choices={0: []}, logprobs=1)
    blocks = list(range(blocks_for(len(tokens))))
    window_blocks = [block % capacity.window_blocks for block in blocks if capacity.window_blocks]
    sequences = [Sequence(-1, request, 0, tokens, blocks=blocks, window_blocks=window_blocks) for _ in range(count)]
    for slot, sequence in enumerate(sequences if capacity.states else (), 1):
        sequence.states[len(tokens)] = slot
    runner.forward([Chunk(sequence, 0, len(tokens), 1) for sequence in sequences])
    runner.sample({})
    for sequence in sequences:
        runner.release(sequence)
