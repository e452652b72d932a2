"""Runs of a fused decoder, compared with transformers."""

import numpy as np
import torch

from tests.decoder.cases import described
from tests.kernels.batches import pack, scattered_tables
from tests.kernels.checks import assert_close
from tests.tiny_models import VOCAB, tiny_model
from tokenport_server.decoder.contract import Capacity

FAMILIES = ["llama", "llama3", "mistral", "qwen2", "qwen3"]

# A step is the (start, end) of some sequences, and the rows whose logits it wants (None is all).
CHUNKED = [
    ({0: (0, 20)}, []),
    ({0: (20, 32), 1: (0, 2)}, [3, 11, 13]),
    ({1: (2, 3), 0: (32, 33)}, None),
    ({0: (33, 34)}, None),
]

# Steps for graphs of several sizes. The last has drafts, one of which passes into a new block.
SHRINKING = [
    ({0: (0, 63), 1: (0, 5), 2: (0, 31), 3: (0, 1), 4: (0, 2)}, [62]),
    ({0: (63, 64), 1: (5, 6), 2: (31, 32), 3: (1, 2), 4: (2, 3)}, None),
    ({2: (32, 33), 0: (64, 65), 4: (3, 4), 1: (6, 7)}, None),
    ({4: (4, 5), 1: (7, 8), 3: (2, 3)}, None),
    ({1: (8, 9), 2: (33, 34)}, [1]),
    ({0: (65, 66)}, None),
    ({0: (66, 67), 1: (9, 10), 2: (34, 35), 3: (3, 4), 4: (5, 6)}, None),
    ({3: (4, 30)}, []),
    ({1: (10, 11), 3: (30, 38), 0: (67, 69)}, None),
]


def assert_decodes_like_transformers(name, device, build, steps):
    """Run `steps` on `build(description, reader)`, in a cache whose every block is in use."""
    model = tiny_model(name).to(device)
    ends = {sequence: end for runs, _ in steps for sequence, (_, end) in runs.items()}
    lengths = [ends[sequence] for sequence in sorted(ends)]
    tokens = [np.random.default_rng(seed).integers(VOCAB, size=length) for seed, length in enumerate(lengths)]
    expected = [model(torch.tensor(ids, device=device)[None]).logits[0] for ids in tokens]
    tables, blocks = scattered_tables(lengths)
    tables, blocks = [table - 1 for table in tables], blocks - 1
    decoder = build(*described(model, device=device))
    decoder.allocate(Capacity(blocks, context_length=128, sequences=6, rows=256))

    for runs, logit_rows in steps:
        batch = pack(list(runs.values()), [tables[s] for s in runs], [tokens[s] for s in runs], logit_rows)
        logits = decoder.forward(batch)
        assert logits.dtype == torch.float32
        assert_close(logits, torch.cat([expected[s][slice(*run)] for s, run in runs.items()])[batch.logit_rows])
        logits.fill_(torch.nan)
    return decoder
