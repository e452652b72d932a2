"""New weights, LoRAs and sleep, on tiny models, against those models' own forward pass."""

import asyncio
import copy
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import peft
import psutil
import pytest
import safetensors.torch
import torch

from tests.adapters.making import lora, peft_logprobs, save_adapter
from tests.processes import serve
from tests.tiny_models import VOCAB, tiny_model
from tests.waiting import wait_until
from tokenport import AsyncClient, AuthenticationError, Client, InvalidRequestError, Server, TokenportError
from tokenport_server.text.stand_in import stand_in_tokenizer

KEY = "the-admins-key"
ADMIN = {"Authorization": f"Bearer {KEY}"}
PORTS = {"port": 0, "grpc_port": 0}
PROMPT = list(range(40, 110))  # more than two blocks
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def tokenizer():
    return stand_in_tokenizer({"vocab_size": VOCAB}).pretrained


@pytest.fixture(scope="module")
def saved(tmp_path_factory, tokenizer):
    """Two models of one shape, of which only the first has a tokenizer."""
    root = tmp_path_factory.mktemp("weights")
    first, second = (tiny_model("llama", seed=seed).eval() for seed in (0, 1))
    first.save_pretrained(root / "first")
    tokenizer.save_pretrained(root / "first")
    second.save_pretrained(root / "second")
    folders = {"first_folder": root / "first", "second_folder": root / "second"}
    return SimpleNamespace(first=first, second=second, log=root / "log", **folders)


@pytest.fixture(scope="module")
def running(saved, tokenizer):
    with Server(saved.first, tokenizer, fused=True, admin_key=KEY, request_log=saved.log, **PORTS) as server:
        yield server


@pytest.fixture
def server(running):
    running.update_weights()
    return running


@pytest.fixture
def client(server):
    with Client(server.grpc_address, api_key=KEY, timeout=60) as connected:
        yield connected


def check(client, model, name=None):
    """That `model` answers, from whatever the cache holds. Returns the answer."""
    answer = client.generate(PROMPT, model=name, max_tokens=4, logprobs=0, **GREEDY)
    choice = answer.choices[0]
    expected = peft_logprobs(model, PROMPT + choice.token_ids)[-4:].tolist()
    assert [entry.logprob for entry in choice.logprobs] == pytest.approx(expected, abs=2e-3)
    return answer


def swap_under_load(client, name, swap):
    """An open stream ends as it would have, no request fails, and each answer is that of its fingerprint."""
    long = {"model": name, "max_tokens": 150, **GREEDY}
    before = client.generate(PROMPT, **long)
    seen, done = set(), threading.Event()

    def ask():
        while not done.is_set():
            answer = client.generate(PROMPT, model=name, max_tokens=8, **GREEDY)
            seen.add((answer.fingerprint, *answer.choices[0].token_ids))

    with ThreadPoolExecutor(2) as threads:
        askers = [threads.submit(ask) for _ in range(2)]
        try:
            with client.generate_stream(PROMPT, **long) as stream:
                fingerprint = swap()
                assert [token for piece in stream for token in piece.token_ids] == before.choices[0].token_ids
        finally:
            done.set()
        for asker in askers:
            asker.result()
    after = client.generate(PROMPT, **long)
    assert stream.fingerprint == before.fingerprint != after.fingerprint == fingerprint
    assert before.choices[0].token_ids[:8] != after.choices[0].token_ids[:8]
    assert seen <= {(answer.fingerprint, *answer.choices[0].token_ids[:8]) for answer in (before, after)}


def test_new_weights_fail_no_request_and_change_no_open_stream(client, saved):
    swap_under_load(client, None, lambda: client.update_weights(saved.second_folder).fingerprint)
    check(client, saved.second)


def test_no_old_prefix_is_reused(server, client, saved):
    check(client, saved.first)
    assert check(client, saved.first).usage.cached_tokens == 64
    body = {"model_path": str(saved.second_folder)}
    reply = httpx.post(f"{server.url}/update_weights_from_disk", json=body, headers=ADMIN, timeout=60).json()
    answer = check(client, saved.second)
    assert (answer.usage.cached_tokens, answer.fingerprint) == (0, reply["fingerprint"])


def test_a_lora_is_replaced_under_its_name_and_outlasts_new_weights(server, client, saved, tmp_path):
    folder = tmp_path / "lora"
    tuned = save_adapter(folder, saved.first, lora(), seed=1)
    server.load_adapter("policy", folder)
    check(client, tuned, "policy")
    tuned = save_adapter(folder, saved.first, lora(), seed=2)
    swap_under_load(client, "policy", lambda: client.update_weights(folder, model="policy").fingerprint)
    check(client, tuned, "policy")

    tuned = save_adapter(folder, saved.first, lora(), seed=3)
    url, body = f"{server.url}/v1/load_lora_adapter", {"lora_name": "policy", "lora_path": str(folder)}
    assert httpx.post(url, json=body, headers=ADMIN).status_code == 400
    assert httpx.post(url, json=body | {"load_inplace": True}, headers=ADMIN).status_code == 200
    before = check(client, tuned, "policy")
    assert before.usage.cached_tokens == 0

    on_second = peft.PeftModel.from_pretrained(copy.deepcopy(saved.second), folder).eval()
    (folder / "adapter_model.safetensors").write_bytes(b"damaged")
    with pytest.raises(InvalidRequestError, match="damaged"):
        client.load_adapter("policy", folder)
    assert check(client, tuned, "policy").fingerprint == before.fingerprint
    server.update_weights(saved.second)
    assert check(client, on_second, "policy").fingerprint != before.fingerprint
    httpx.post(f"{server.url}/v1/unload_lora_adapter", json={"lora_name": "policy"}, headers=ADMIN).raise_for_status()
    assert len(client.models()) == 1


def with_tensors(change):
    def spoil(folder):
        tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
        change(tensors)
        safetensors.torch.save_file(tensors, folder / "model.safetensors")

    return spoil


def cut_short(folder):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-100])


def with_other_rope(folder):
    config = json.loads((folder / "config.json").read_text())
    config["rope_parameters"]["rope_theta"] *= 2
    (folder / "config.json").write_text(json.dumps(config))


UP = "model.layers.0.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (cut_short, "cut short|cannot be loaded"),
        (shutil.rmtree, "next"),
        (with_other_rope, "rope_theta"),
        (lambda folder: tiny_model("llama", num_hidden_layers=5).save_pretrained(folder), "num_hidden_layers"),
        (with_tensors(lambda tensors: tensors.pop(UP)), "lack"),
        (with_tensors(lambda tensors: tensors.update({UP: tensors[UP][1:]})), "shape"),
        (with_tensors(lambda tensors: tensors[UP].fill_(torch.nan)), "NaN"),
    ],
)
def test_refused_weights_leave_the_old_ones_serving(client, saved, tmp_path, spoil, words):
    before = check(client, saved.first).fingerprint
    spoil(folder := shutil.copytree(saved.second_folder, tmp_path / "next"))
    with pytest.raises(InvalidRequestError, match=words):
        client.update_weights(folder)
    assert check(client, saved.first).fingerprint == before


def test_only_the_admin_gives_a_path(server, client, saved):
    path = str(saved.second_folder)
    body = {"model_path": path, "lora_name": "mine", "lora_path": path}
    for route in ("update_weights_from_disk", "v1/load_lora_adapter", "v1/unload_lora_adapter", "sleep", "wake_up"):
        assert httpx.post(f"{server.url}/{route}", json=body, headers={"Authorization": "Bearer no"}).status_code == 401
    with Client(server.grpc_address, api_key="no") as other:
        for call in (
            other.sleep,
            other.wake,
            lambda: other.update_weights(path),
            lambda: other.load_adapter("a", path),
        ):
            with pytest.raises(AuthenticationError):
                call()
    check(client, saved.first)


def test_an_order_for_another_model_never_falls_to_the_default_one(server, client, saved):
    path = str(saved.second_folder)
    body = {"model_path": path, "lora_name": "mine", "lora_path": path}
    for route in ("sleep", "wake_up", "update_weights_from_disk", "v1/load_lora_adapter"):
        for sent in {"json": body | {"model": "other"}}, {"json": body, "params": {"model": "other"}}:
            reply = httpx.post(f"{server.url}/{route}", headers=ADMIN, **sent)
            assert (reply.is_client_error, "'other'" in reply.text) == (True, True), route
    check(client, saved.first)


def test_the_request_log_names_the_admin(client, saved):
    client.wake()
    wait_until(lambda: '"call": "WakeModel", "request_id": "", "key": "admin"' in saved.log.read_text())
    assert KEY not in saved.log.read_text()


def test_a_request_does_not_wake_a_model_and_it_wakes_with_its_newest_weights(server, client, saved):
    fingerprint = client.update_weights(saved.second_folder).fingerprint
    assert httpx.post(f"{server.url}/sleep", headers=ADMIN).json()["state"] == "asleep"
    with pytest.raises(TokenportError) as refusal:
        client.generate(PROMPT)
    reply = httpx.post(f"{server.url}/v1/completions", json={"prompt": PROMPT})
    assert (refusal.value.reason, reply.status_code) == ("MODEL_ASLEEP", 503)
    assert httpx.get(f"{server.url}/is_sleeping").json() == {"is_sleeping": True}
    assert httpx.post(f"{server.url}/wake_up", headers=ADMIN, timeout=60).json()["state"] == "loaded"
    assert check(client, saved.second).fingerprint == fingerprint

    async def sleep_and_update():
        async with AsyncClient(server.grpc_address, api_key=KEY) as other:
            return [(await other.sleep()).state, (await other.update_weights(saved.first_folder)).state]

    assert asyncio.run(sleep_and_update()) == ["asleep", "loaded"]
    check(client, saved.first)


@pytest.mark.parametrize("kind", ["fused", "fused with a LoRA", "lent"])
def test_weights_come_from_the_model_in_memory(kind, tokenizer, saved):
    model = tiny_model("llama", seed=2).eval()
    model = peft.get_peft_model(model, lora()).eval() if "LoRA" in kind else model

    def train():
        with torch.no_grad():
            for name, weight in model.named_parameters():
                weight += 0.05 * torch.randn(weight.shape) * ("LoRA" not in kind or "lora_" in name)
        return copy.deepcopy(model)

    reference = copy.deepcopy(model)
    with Server(model, tokenizer, fused=kind != "lent", **PORTS) as server, Client(server.grpc_address) as client:
        first = check(client, reference).fingerprint
        if kind == "lent":
            server.sleep()
            reference = train()
            server.wake()
            check(client, reference)
            server.update_weights(saved.second)
            check(client, saved.second)
            model.load_state_dict(saved.first.state_dict())
        reference = saved.first if kind == "lent" else train()
        assert server.update_weights() == check(client, reference).fingerprint != first
        with pytest.raises(ValueError, match="another model"):
            server.update_weights(tiny_model("llama", num_hidden_layers=5))
        check(client, reference)


@pytest.mark.slow
def test_a_served_folder_takes_new_weights_in_every_tier_and_sleeps_without_a_process(saved, tmp_path):
    flags = ["--admin-key", KEY, "--kv-cache-dir", tmp_path / "kv", "--kv-cache-host-size", "10MB"]
    with serve(saved.first_folder, *flags) as served, Client(served.grpc_address, api_key=KEY) as client:
        first = check(client, saved.first).fingerprint
        second = client.update_weights(saved.second_folder).fingerprint
        assert check(client, saved.second).usage.cached_tokens == 0
        assert client.update_weights(saved.first_folder).fingerprint == first != second
        assert check(client, saved.first).usage.cached_tokens == 64  # the folder kept these weights' own prefix

        def engines():
            children = psutil.Process(served.command.process.pid).children()
            return sum("tokenport_server.backends.child" in child.cmdline() for child in children)

        client.update_weights(saved.second_folder)
        assert engines() == 1
        client.sleep()
        assert engines() == 0
        assert client.wake().fingerprint == check(client, saved.second).fingerprint == second
