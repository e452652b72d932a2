"""A stand-in for a model, without torch: the next token is a function of the seed, the choice and the history."""

import random
import zlib

from tokenport_server.engine.messages import Score
from tokenport_server.engine.step import Outcome
from tokenport_server.options import EngineInfo

CONTEXT = 4096


def engine_info(vocabulary):
    sizes = {"context_length": CONTEXT, "vocab_size": vocabulary.size, "kv_cache_tokens": 2**16, "kv_cache_bytes": 1}
    return EngineInfo(device="cpu", dtype="float32", runner="paged", **sizes)


class HashRunner:
    def __init__(self, vocabulary, before_step=lambda chunks: None):
        self.size, self.before_step = vocabulary.size, before_step

    def forward(self, chunks):
        self.before_step(chunks)
        self.chunks = chunks

    def sample(self, masks):
        return [self._outcome(chunk, masks.get(index)) for index, chunk in enumerate(self.chunks)]

    def release(self, sequence):
        pass

    def _outcome(self, chunk, mask):
        sequence, request, token = chunk.sequence, chunk.sequence.request, None
        if chunk.logit_rows and chunk.end == len(sequence.tokens):
            if mask is None:
                barred = request.stop_tokens if sequence.made < request.min_tokens else ()
                allowed = [each for each in range(self.size) if each not in barred]
            else:
                bits = int.from_bytes(mask, "little")
                allowed = [each for each in range(self.size) if bits >> each & 1]
            history = repr((request.sampling.seed, sequence.choice, sequence.tokens)).encode()
            weights = [2 ** request.sampling.logit_bias.get(each, 0) for each in allowed]
            (token,) = random.Random(zlib.crc32(history)).choices(allowed, weights)
        rows = range(chunk.end - chunk.logit_rows, chunk.end) if request.logprobs is not None else ()
        return Outcome(token, [Score(-row / 8, [(row % self.size, -0.5)][: request.logprobs]) for row in rows])
