"""Each family answers about two images as transformers does, on both fused forms."""

import os
import shutil
from dataclasses import replace
from functools import cache

import pytest
import torch

from tests.images.checkpoints import FAMILIES, token_request
from tests.images.pictures import drawn, saved
from tests.runners.driving import start
from tests.runners.graphed import graphed_form
from tokenport_server.decoder.device import DeviceDecoder
from tokenport_server.engine.loop import Engine
from tokenport_server.engine.messages import PromptRead
from tokenport_server.hardware import has_fast_bfloat16
from tokenport_server.images.encoder import ImageEncoder
from tokenport_server.kernels import reference
from tokenport_server.startup import loaded

A, B = drawn(), drawn(70, 110, seed=1)
CHAT = ("user", "What is this?", A), ("assistant", "A blot."), ("user", B, "And this one, then?")
SCORED = {"echo": True, "logprobs": 0, "max_tokens": 6, "ignore_eos": True, "temperature": 0}
each_family = pytest.mark.parametrize("name", FAMILIES)


@pytest.fixture(scope="module")
def fused(checkpoint):
    return cache(lambda name: start(checkpoint(name).folder, vocab=256))


def new_engine(started, **limits):
    return Engine(started.runner, replace(started.limits, **limits), tower=started.tower)


def answers(engine, *requests):
    events = [[] for _ in requests]
    for number, request in enumerate(requests):
        engine.add(number, request)
    while engine.busy:
        for number, event in engine.step():
            events[number].append(event)
    return events


def gap(checkpoint, request, events):
    """The mean, over the prompt and the answer."""
    read, *made = events
    assert isinstance(read, PromptRead), read
    inputs, tokens = checkpoint.inputs(*CHAT), torch.tensor([[event.token for event in made]])
    assert inputs["input_ids"][0].tolist() == request.prompt
    del inputs["attention_mask"]
    for name in inputs.keys() & {"input_ids", "token_type_ids", "mm_token_type_ids"}:
        inputs[name] = torch.cat([inputs[name], tokens * (name == "input_ids")], dim=1)
    logprobs = checkpoint.model(**inputs, use_cache=False).logits[0, :-1].log_softmax(-1)
    own = logprobs.gather(1, inputs["input_ids"][0, 1:, None])[:, 0]
    ours = torch.tensor([score.logprob for score in (*read.scores, *(event.score for event in made))])
    return (ours - own).abs().mean().item()


@each_family
def test_two_images_have_transformers_logprobs_on_a_cpu_however_they_are_chunked(checkpoint, text_layer, fused, name):
    request, other = (
        token_request(text_layer(name), *CHAT, **SCORED),
        token_request(text_layer(name), ("user", B), max_tokens=9),
    )
    (whole,) = answers(new_engine(fused(name)), request)
    _, sliced = answers(new_engine(fused(name), rows=13), other, request)
    assert gap(checkpoint(name), request, whole) < 0.001
    assert sliced == whole


@pytest.mark.parametrize("name", ["idefics3", "gemma3", "gemma4", "mistral3", "qwen3_vl", "qwen3_5"])
def test_two_images_have_transformers_logprobs_on_the_device_form(checkpoint, text_layer, monkeypatch, name):
    def make_form(decoder, reader, *_, **__):
        if name.startswith("qwen"):  # its answer's positions must reach the graphs, which here run their step again
            return graphed_form(decoder, reader)
        return DeviceDecoder(decoder, reader, reference)

    monkeypatch.setattr(loaded, "make_form", make_form)
    started, request = start(checkpoint(name).folder, vocab=256), token_request(text_layer(name), *CHAT, **SCORED)
    assert started.info.runner == "fused"
    _, events = answers(
        new_engine(started, rows=29), token_request(text_layer(name), ("user", "Hi"), max_tokens=9), request
    )
    assert gap(checkpoint(name), request, events) < 0.001


@each_family
def test_the_same_image_hits_the_cache_and_another_never_does(text_layer, fused, name):
    def ask(engine, image, question):
        turn = "user", "Here is a picture for you to look at.", image, question
        request = token_request(text_layer(name), turn, logprobs=0, max_tokens=3, temperature=0)
        read, *made = answers(engine, request)[0]
        return read.cached_tokens, made, request.images[0].runs[0][0]

    engine = new_engine(fused(name))
    ask(engine, A, "What?")
    cached, again, start_of_image = ask(engine, A, "Why?")
    assert (cached > start_of_image, engine.images.encoded) == (True, 1)
    cached, other, _ = ask(engine, drawn(seed=2), "Why?")
    assert (cached <= start_of_image, engine.images.encoded) == (True, 2)
    assert other != again == ask(new_engine(fused(name)), A, "Why?")[1]


@pytest.mark.parametrize("name", ["gemma4", "qwen3_vl"])
def test_a_seeded_answer_goes_on_at_another_replica(checkpoint, text_layer, fused, name):
    model, asked = text_layer(name), {"seed": 3, "max_tokens": 10, "logprobs": 0, "ignore_eos": True}
    request = token_request(model, *CHAT, **asked)
    _, *whole = answers(new_engine(fused(name)), request)[0]
    so_far = [{"token_ids": [event.token for event in whole[:4]]}]
    resume = {"fingerprint": model.fingerprint, "prompt_token_ids": request.prompt, "choices": so_far}
    other = start(checkpoint(name).folder, vocab=256)
    assert answers(new_engine(other), token_request(model, *CHAT, resume=resume, **asked))[0][1:] == whole[4:]


@pytest.mark.slow
def test_two_ranks_take_images(checkpoint, text_layer):
    started = start(checkpoint("qwen3_vl").folder, vocab=256, tensor_parallel=2)
    request = token_request(text_layer("qwen3_vl"), *CHAT, **SCORED)
    assert gap(checkpoint("qwen3_vl"), request, *answers(new_engine(started), request)) < 0.001


@pytest.mark.skipif(not has_fast_bfloat16(), reason="needs AVX-512 BF16")
@each_family
def test_the_tuned_tower_is_as_near_to_float32_as_its_precision_allows(checkpoint, text_layer, name):
    exact, tuned = (
        ImageEncoder(checkpoint(name).folder, text_layer(name).layout, torch.device("cpu"), dtype).encode(
            saved(A), lambda: None
        )
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert tuned.dtype == torch.bfloat16
    assert (tuned - exact).norm() < 0.05 * exact.norm()


def test_a_tower_is_not_read_from_a_file_that_has_changed_and_text_goes_on(checkpoint, text_layer, tmp_path):
    folder, model = shutil.copytree(checkpoint("idefics3").folder, tmp_path / "copy"), text_layer("idefics3")
    engine = new_engine(start(folder))
    os.utime(folder / "model.safetensors", (0, 0))
    (failure,), text = answers(engine, *(token_request(model, ("user", each), max_tokens=2) for each in (A, "Hi")))
    assert failure.error.startswith("Could not process image")
    assert "has changed" in failure.error
    assert text[-1].finish in ("length", "stop")
