"""What the device form must compute, on any kernels. A subclass supplies the fixtures `build`, `device` and `steps`.

`build(description, reader)` makes the decoder.
"""

import copy
import zlib
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.decoder.cases import CASES, case_model, described
from tests.kernels.batches import pack, scattered_tables, with_room_for_states, with_states
from tests.tiny_models import VOCAB
from tokenport_server.decoder.contract import Capacity
from tokenport_server.decoder.description import Linear, find
from tokenport_server.decoder.reader import Reader, join_terms
from tokenport_server.kernels.quantized import quantize
from tokenport_server.weights.lora import LowRank
from tokenport_server.weights.quantized.fp8 import round_to_fp8
from tokenport_server.weights.source import ALL, held_source, split_experts

GAP = 1e-3  # the most by which any logprob may differ from transformers' in float32
TABLE = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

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


def with_table(weight, module):
    scales = weight.unflatten(1, (-1, 32)).abs().amax(2) / 12
    nearest = (weight / scales.repeat_interleave(32, 1))[..., None].sub(torch.tensor(TABLE)).abs().argmin(2)
    return replace(quantize(weight, 4), codes=(nearest - 8).to(torch.int8), scales=scales, table=TABLE)


def uneven(weight, module):
    """As GPTQ may leave them: experts differ in their bits, in having offsets, and in the order of their inputs."""
    parent = zlib.crc32(module.rpartition(".")[0].encode())
    order = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(parent)) if parent % 3 else None
    rounded = quantize(weight if order is None else weight[:, order], 8 if ".1.down" in module else 4)
    return replace(rounded, order=order, offsets=rounded.scales / 3 if parent % 2 else None)


ROUNDINGS = {
    "q4": lambda weight, _: quantize(weight, 4),
    "q8": lambda weight, _: quantize(weight, 8),
    "fp8": lambda weight, _: round_to_fp8(weight),
    "table": with_table,
    "uneven": uneven,
}


def modules_of(decoder, roles, experts=True):
    linears = [each for each in find(Linear, decoder) if each.role in roles and (experts or not each.experts)]
    return sorted({p.module.format(e) for each in linears for p in each.parts for e in range(each.experts or 1)})


def rounded(model, rounding, device):
    """Round the model's weights in place, and return its description and a reader of their codes."""
    decoder, _ = described(model)
    source = dict(split_experts(held_source(model.state_dict())))
    for module in modules_of(decoder, ("layer", "head", "table")):
        weight = source[f"{module}.weight"].read(ALL)
        codes = rounding(weight.contiguous(), module)
        weight.copy_(codes.float())
        source[f"{module}.weight"] = replace(source[f"{module}.weight"], read=codes.__getitem__)
    return decoder, Reader(source, torch.device(device), model.dtype)


def adapted(model, rank, seed, keeps=lambda module: True):
    """A random adapter, and a copy of the model with it merged."""
    (decoder, _), merged, terms = described(model), copy.deepcopy(model), {}
    source, generator = held_source(merged.state_dict()), torch.Generator().manual_seed(seed)
    for module in filter(keeps, modules_of(decoder, ("layer", "router"), experts=False)):
        weight = source[f"{module}.weight"].read(ALL)
        a, b = (torch.randn(size, generator=generator) for size in ((rank, weight.shape[1]), (len(weight), rank)))
        terms[module] = LowRank(a / weight.shape[1] ** 0.5, 0.3 * b / rank**0.5)
        weight += terms[module].b @ terms[module].a
    return join_terms(decoder, terms, {}), merged


def batches_of(steps, slots=None, decoder=None):
    """Each sequence's tokens, the steps as batches, and a capacity whose every block they use.

    They have state slots if the `decoder` needs those.
    """
    ends = {sequence: end for runs, _ in steps for sequence, (_, end) in runs.items()}
    lengths = [ends[sequence] for sequence in sorted(ends)]
    tokens = [np.random.default_rng(seed).integers(VOCAB, size=length) for seed, length in enumerate(lengths)]
    tables, blocks = scattered_tables(lengths)
    batches = []
    for runs, logit_rows in steps:
        batch = pack(list(runs.values()), [tables[s] - 1 for s in runs], [tokens[s] for s in runs], logit_rows)
        used = np.array([slots[s] if slots else 0 for s in runs], np.int32)
        batches.append(replace(batch, adapters=used if used.any() else None))
    capacity = Capacity(blocks - 1, context_length=128, sequences=6, rows=256)
    if decoder and decoder.cache_layout().state_bytes:
        return tokens, list(map(with_states, batches)), with_room_for_states(capacity)
    return tokens, batches, capacity


def largest_gap(decoder, models, steps, slots=None, allocate=True):
    """`models` has the oracle for each adapter's slot, and `slots` has each sequence's."""
    tokens, batches, capacity = batches_of(steps, slots, decoder)
    oracles = [models[slots[sequence] if slots else 0] for sequence in range(len(tokens))]
    expected = [model(torch.tensor(ids)[None]).logits[0] for model, ids in zip(oracles, tokens, strict=True)]
    if allocate:
        decoder.allocate(capacity)
    gaps = []
    for (runs, _), batch in zip(steps, batches, strict=True):
        logits = decoder.forward(batch)
        assert logits.dtype == torch.float32
        wanted = torch.cat([expected[s][slice(*run)] for s, run in runs.items()])[batch.logit_rows]
        gaps.append((logits.cpu().log_softmax(1) - wanted.log_softmax(1)).abs())
        logits.fill_(torch.nan)  # the caller may overwrite them
    return torch.cat(gaps).max().item()


def assert_same_bits_in_any_batch(decoder, first_steps):
    """Sequence 0's next four rows: alone and one by one, and then as one chunk among other sequences' rows."""
    start = first_steps[-1][0][0][1]
    alone = [({0: (position, position + 1)}, None) for position in range(start, start + 4)]
    crowded = ({1: (0, 3), 0: (start, start + 4), 2: (0, 1)}, [3, 4, 5, 6])
    _, batches, capacity = batches_of([*first_steps, *alone, crowded], decoder=decoder)
    decoder.allocate(capacity)
    *one_by_one, together = [decoder.forward(batch).clone() for batch in batches][len(first_steps) :]
    assert torch.equal(torch.cat(one_by_one), together)


class DecoderChecks:
    @pytest.mark.parametrize("name", CASES)
    def test_every_case_matches_transformers(self, build, device, steps, name):
        model = case_model(name)
        assert largest_gap(build(*described(model, device=device)), [model], steps) < GAP

    @pytest.mark.parametrize(
        ("name", "rounding"),
        [
            ("glm4_moe", "q4"),
            ("gemma4_text", "q8"),
            ("odd_sizes", "fp8"),
            ("gpt_oss", "table"),
            ("mixtral", "uneven"),
            ("qwen3_next", "q4"),
        ],
    )
    def test_quantized_weights_match_transformers_on_the_same_values(self, build, device, steps, name, rounding):
        model = case_model(name)
        assert largest_gap(build(*rounded(model, ROUNDINGS[rounding], device)), [model], steps) < GAP

    @pytest.mark.parametrize("name", ["phi3", "gemma4_text", "glm4_moe", "odd_sizes", "qwen3_next"])
    def test_each_sequence_has_its_own_adapter(self, build, device, steps, name):
        model = case_model(name)
        decoder, models = build(*described(model, device=device)), {0: model}
        for slot, rank, keeps in ((1, 3, lambda module: "mlp" in module), (9, 20, lambda module: True)):
            adapter, models[slot] = adapted(model, rank, slot, keeps)
            decoder.set_adapter(slot, adapter)
        assert largest_gap(decoder, models, steps, slots=[9, 1, 0, 9, 1]) < GAP
