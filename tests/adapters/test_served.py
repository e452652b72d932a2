"""Adapters of a trained model, through a real server."""

import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.adapters.making import lora, peft_logprobs, save_adapter
from tests.processes import SMALL_MODEL, Command, serve
from tests.rpc.calls import chat, details
from tests.runners.test_real_models import TEXT, folder_of
from tests.tiny_models import tiny_model
from tokenport.v1 import inference_pb2 as pb
from tokenport.v1.inference_pb2_grpc import InferenceServiceStub

_ADMIN = [("authorization", "Bearer secret")]
_TEMPLATE = "{% for message in messages %}Q: {{ message.content }}\n{% endfor %}A:"


@pytest.fixture(scope="module")
def smol():
    folder = folder_of(SMALL_MODEL)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return SimpleNamespace(model=model, tokenizer=AutoTokenizer.from_pretrained(folder))


@pytest.fixture(scope="module")
def site(smol, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mon modèle")
    tuned = save_adapter(folder, smol.model, lora(r=16, lora_alpha=32), noise=0.035)
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    with (
        serve(SMALL_MODEL, "--adapter", f"tuned={folder}", "--admin-key", "secret") as server,
        grpc.insecure_channel(server.grpc_address) as channel,
    ):
        yield SimpleNamespace(url=server.url, stub=InferenceServiceStub(channel), folder=str(folder), tuned=tuned)


def _scored(stub, model, ids):
    request = pb.GenerateRequest(model=model, token_ids=pb.TokenIds(ids=ids), max_tokens=0, echo=True, logprobs=0)
    return torch.tensor([entry.logprob for entry in stub.Generate(request).echo.logprobs[1:]])


def _names(stub):
    return [model.name for model in stub.ListModels(pb.ListModelsRequest()).models]


def _refusal(call, request, metadata=_ADMIN):
    with pytest.raises(grpc.RpcError) as caught:
        call(request, metadata=metadata)
    return details(caught.value)[0], caught.value.details()


def test_an_adapter_is_chosen_by_name_and_gives_the_logprobs_of_peft(site, smol):
    ids = smol.tokenizer.encode(TEXT)
    expected = peft_logprobs(site.tuned, ids)
    adapted, plain = ((_scored(site.stub, name, ids) - expected).abs().mean().item() for name in ("tuned", ""))
    assert adapted < 0.08 < 0.3 < plain


def test_an_adapter_is_listed_with_its_parent_and_has_its_own_template(site):
    with urllib.request.urlopen(f"{site.url}/v1/models") as reply:
        listed = [(model["id"], model["parent"], model["state"]) for model in json.load(reply)["data"]]
    assert listed == [(SMALL_MODEL, None, "loaded"), ("tuned", SMALL_MODEL, "loaded")]
    parent, child = site.stub.ListModels(pb.ListModelsRequest()).models
    assert parent.fingerprint != child.fingerprint
    assert child.tokenizer.chat_template == _TEMPLATE != parent.tokenizer.chat_template


def test_an_adapter_is_added_at_run_time_and_removed_only_after_its_requests(site):
    stub, add = site.stub, pb.LoadModelRequest(model="late", adapter_path=site.folder)
    assert _refusal(stub.LoadModel, add, metadata=[])[0] == "INVALID_KEY"
    assert stub.LoadModel(add, metadata=_ADMIN).model.parent == SMALL_MODEL
    assert "To replace it, set `replace`" in _refusal(stub.LoadModel, add)[1]

    settings = {"prompt": "Once", "temperature": 0, "ignore_eos": True}
    stream = stub.GenerateStream(pb.GenerateRequest(model="late", max_tokens=4000, **settings))
    next(stream)
    with ThreadPoolExecutor() as threads:
        unloading = threads.submit(stub.UnloadModel, pb.UnloadModelRequest(model="late"), metadata=_ADMIN)
        while "late" in _names(stub):
            pass
        assert _refusal(stub.Generate, pb.GenerateRequest(model="late", **settings))[0] == "MODEL_NOT_FOUND"
        [twin] = stub.Generate(pb.GenerateRequest(model="tuned", max_tokens=12, **settings)).choices
        tokens = []
        while len(tokens) < 12:
            tokens += next(stream).delta.token_ids
        assert tokens[:12] == twin.token_ids
        assert not unloading.done()
        stream.cancel()
        assert unloading.result().model.state == pb.MODEL_STATE_UNLOADED


def test_a_bad_adapter_is_refused_and_the_others_keep_serving(site, tmp_path):
    save_adapter(tmp_path, tiny_model("llama"), lora())
    for path, cause in [(tmp_path, "another base model"), (tmp_path / "absent", "neither a folder")]:
        assert cause in _refusal(site.stub.LoadModel, pb.LoadModelRequest(model="bad", adapter_path=str(path)))[1]
    assert _refusal(site.stub.Generate, pb.GenerateRequest(model=site.folder, prompt="a"))[0] == "MODEL_NOT_FOUND"
    assert _names(site.stub) == [SMALL_MODEL, "tuned"]
    assert site.stub.Generate(pb.GenerateRequest(model="tuned", prompt="a", max_tokens=2)).usage.completion_tokens


@pytest.mark.slow
def test_an_adapter_comes_back_with_its_parent(site, smol):
    ids = smol.tokenizer.encode(TEXT)
    before = _scored(site.stub, "tuned", ids)
    site.stub.UnloadModel(pb.UnloadModelRequest(), metadata=_ADMIN)
    assert {model.state for model in site.stub.ListModels(pb.ListModelsRequest()).models} == {pb.MODEL_STATE_UNLOADED}
    assert torch.equal(_scored(site.stub, "tuned", ids), before)


@pytest.mark.slow
def test_an_adapters_folder_serves_by_itself_with_its_own_tokens(tmp_path):
    folder = folder_of(SMALL_MODEL)
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
        AutoTokenizer.from_pretrained(folder),
    )
    tokenizer.add_special_tokens({"eos_token": "<|over|>"})
    tokenizer.chat_template = _TEMPLATE
    tokenizer.save_pretrained(tmp_path)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.name_or_path = "/a/dead/path"
    tuned = save_adapter(
        tmp_path, model, lora(r=16, lora_alpha=32, modules_to_save=["embed_tokens", "lm_head"]), noise=0.035
    )

    with Command("model-server", tmp_path, "--port", 0) as command:
        assert command.wait() == 1
        command.expect("Error: .*/a/dead/path.*--base")
    with Command("model-server", tmp_path, "--base", SMALL_MODEL, "--port", 0) as command:
        stub = InferenceServiceStub(grpc.insecure_channel(command.expect(r"gRPC +(\S+:\d+)")[1]))
        command.expect("Runner +fused")
        ids = tokenizer.encode(f"<|over|>{TEXT}")
        assert (_scored(stub, tmp_path.name, ids) - peft_logprobs(tuned, ids)).abs().mean() < 0.08
        reply = stub.Generate(pb.GenerateRequest(chat=chat("Hi"), logit_bias={tokenizer.eos_token_id: 100}))
        assert tokenizer.decode(reply.accepted.prompt_token_ids) == "Q: Hi\nA:"
        assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("", pb.FINISH_REASON_STOP)
