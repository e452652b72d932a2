"""What transformers honours of a checkpoint's generation config is honoured, or stops the load by name."""

import pytest
import torch
from transformers import GenerationConfig

from tests.catalog.loading import checkpoint, load, prepare
from tests.text.samples import sentencepiece
from tests.tiny_models import tiny_model
from tokenport_server.engine.messages import TokenMade, Vocabulary
from tokenport_server.engine.sequence import Sequence
from tokenport_server.engine.step import Chunk
from tokenport_server.errors import StartupError
from tokenport_server.kernels.sampling import draw
from tokenport_server.runners.sampler import Sampler
from tokenport_server.text.generation_config import RULE_NAMES
from tokenport_server.text.settings import RULES

PROMPT = [1, 260, 261, 262]


@pytest.fixture(scope="module")
def network():
    return tiny_model("qwen2", vocab_size=sentencepiece().size)


def theirs(network, config):
    made = network.generate(torch.tensor([PROMPT]), generation_config=GenerationConfig(pad_token_id=0, **config))
    return made[0, len(PROMPT) :].tolist()


def ours(network, request):
    sequence, sampler = Sequence(0, request, 0, list(PROMPT)), Sampler(Vocabulary(network.config.vocab_size), draw)
    while sequence.made < request.max_tokens and sequence.tokens[-1] not in request.stop_tokens:
        logits, end = network(torch.tensor([sequence.tokens])).logits[:, -1], len(sequence.tokens)
        sequence.tokens.append(sampler.sample([Chunk(sequence, end - 1, end, 1)], logits, {})[0].token)
    return sequence.tokens[len(PROMPT) :]


# Each is made from the tokens of a free run, so that it changes them.
RULES_OF = {
    "suppress_tokens": lambda free: {"suppress_tokens": free[1:3]},
    "begin_suppress_tokens": lambda free: {"begin_suppress_tokens": free},
    "bad_words_ids": lambda free: {"bad_words_ids": [[free[1]], [2]]},
    "sequence_bias": lambda free: {"sequence_bias": [[[free[0]], -9.0], [[77], 1.5]]},
    "min_new_tokens": lambda free: {"eos_token_id": [2, free[0]], "min_new_tokens": 3},
    "min_length": lambda free: {"eos_token_id": [2, free[0]], "min_length": 7},
    "max_length": lambda free: {"max_length": 9, "max_new_tokens": None},
}


@pytest.mark.parametrize("name", RULES_OF)
def test_an_answer_is_that_of_transformers(network, tmp_path, name):
    config = {"do_sample": False, "max_new_tokens": 8, "eos_token_id": 2}
    free = theirs(network, config)
    config |= RULES_OF[name](free)
    model = load(checkpoint(tmp_path, {"generation_config.json": config}))
    assert ours(network, prepare(model, token_ids={"ids": PROMPT}).tokens) == theirs(network, config) != free


def test_a_request_sets_its_own_length_but_cannot_lift_a_suppressed_token(tmp_path):
    config = {"max_length": 9, "min_new_tokens": 50, "suppress_tokens": [7]}
    model = load(checkpoint(tmp_path, {"generation_config.json": config}))
    request = prepare(model, prompt="a", max_tokens=20, logit_bias={7: 100}).tokens
    assert (request.max_tokens, request.min_tokens, request.sampling.logit_bias) == (20, 20, {7: -torch.inf})


def test_a_stop_string_ends_an_answer(tmp_path):
    model = load(checkpoint(tmp_path, {"generation_config.json": {"stop_strings": "bc"}}))
    tokens = model.tokenizer.pretrained.convert_tokens_to_ids(list("abca"))
    delta, _ = prepare(model, prompt="a").answer.fold([TokenMade(0, token) for token in tokens])
    assert (delta.text, delta.finish) == ("a", "stop")


def test_an_old_checkpoint_has_its_settings_in_config_json(tmp_path):
    dumped = {"do_sample": False, "max_length": 20, "top_k": 50, "num_beams": 1, "bad_words_ids": None}
    config = {"model_type": "llama", **dumped, "repetition_penalty": 1.2, "suppress_tokens": [7]}
    model = load(checkpoint(tmp_path, {"config.json": config}))
    assert model.defaults == {"temperature": 1.0, "repetition_penalty": 1.2, "suppress_tokens": [7]}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("num_beams", 4),
        ("no_repeat_ngram_size", 3),
        ("forced_eos_token_id", 0),
        ("typical_p", 0.9),
        ("bad_words_ids", [[5, 6]]),
        ("sequence_bias", [[[5, 6], 1.0]]),
        ("suppress_tokens", [-1]),
    ],
)
def test_what_cannot_be_honoured_stops_the_load_until_it_is_removed(tmp_path, name, value):
    checkpoint(tmp_path, {"generation_config.json": {"do_sample": True, name: value}})
    with pytest.raises(StartupError, match=f'sets {name}.*"{name}": null'):
        load(tmp_path)
    assert load(tmp_path, generation_defaults={name: None}).defaults == {"temperature": 1.0}


# They bear on speed, on what `generate` returns, on encoder-decoders, or on a search that is refused.
HARMLESS = """
    _from_model_config transformers_version pad_token_id bos_token_id decoder_start_token_id
    use_cache cache_implementation cache_config max_cache_len compile_config disable_compile low_memory
    continuous_batching_config prefill_chunk_size renormalize_logits remove_invalid_values
    output_attentions output_hidden_states output_scores output_logits return_dict_in_generate
    early_stopping length_penalty diversity_penalty num_beam_groups
    use_mtp is_assistant num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold
    prompt_lookup_num_tokens max_matching_ngram_size assistant_early_exit assistant_lookbehind target_lookbehind
    assistant_ensemble_weight speculation_type
"""


def test_no_field_that_transformers_knows_is_overlooked():
    known = {*RULES, *RULE_NAMES, "max_new_tokens", "do_sample", "eos_token_id", *HARMLESS.split()}
    assert vars(GenerationConfig()).keys() <= known
