import pytest

from tests.replicas.synthetic import hash_engine
from tokenport_server.engine.messages import TokenMade, TokenRequest

POISON = 13


def endings(engine, *prompts):
    for request_id, token in enumerate(prompts):
        engine.add(request_id, TokenRequest(prompt=[token], max_tokens=3, choices={0: []}))
    while engine.busy:
        yield from (
            (key, event.finish) for key, event in engine.step() if isinstance(event, TokenMade) and event.finish
        )


@pytest.mark.parametrize("prompts", [[POISON], [POISON] * 5, [1, POISON], [POISON, 1, POISON]])
def test_requests_that_fail_the_model_are_blamed_and_the_engine_lives(model, prompts):
    def fail_on_poison(chunks):
        assert all(chunk.sequence.tokens[0] != POISON for chunk in chunks)

    ended = sorted(endings(hash_engine(model.backend.vocabulary, fail_on_poison), *prompts))
    assert ended == [(key, "error" if token == POISON else "length") for key, token in enumerate(prompts)]


def test_an_engine_that_fails_every_step_ends_and_blames_nobody(model):
    with pytest.raises(RuntimeError, match="trivial"):
        next(endings(hash_engine(model.backend.vocabulary, lambda chunks: 1 / 0), 1, 2, 3))
