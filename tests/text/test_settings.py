import pytest

from tokenport_server.errors import StartupError
from tokenport_server.text.settings import generation_defaults


def test_the_operator_overrides_the_checkpoint():
    config = {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "min_p": None, "max_new_tokens": 9, "eos_token_id": 2}
    expected = {"temperature": 0.2, "top_p": 0.9, "max_tokens": 9}
    assert generation_defaults(config, {"temperature": 0.2, "top_k": None}) == expected


def test_a_checkpoint_is_greedy_only_if_it_says_so():
    assert generation_defaults({}, {}) == {"temperature": 1.0}
    assert generation_defaults({"do_sample": False, "temperature": 0.7}, {}) == {"temperature": 0.0}


@pytest.mark.parametrize(
    ("config", "overrides", "words"),
    [
        ({}, {"temprature": 1}, "no setting 'temprature'"),
        ({}, {"top_k": 1.5}, "--generation-defaults, top_k"),
        ({}, {"top_p": "high"}, "--generation-defaults, top_p"),
        ({"top_p": 7}, {}, "generation_config.json, top_p"),
    ],
)
def test_a_bad_default_is_named(config, overrides, words):
    with pytest.raises(StartupError, match=words):
        generation_defaults(config, overrides)
