"""`tokenport.Server`, on tiny models, against those models' own forward pass."""

import asyncio
import copy
import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from urllib.request import Request, urlopen

import grpc
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests.adapters.making import lora, save_adapter
from tests.tiny_models import VOCAB, save_tiny_model, tiny_model
from tokenport import Client, Server
from tokenport.v1 import inference_pb2 as pb
from tokenport.v1.inference_pb2_grpc import InferenceServiceStub
from tokenport_server.text.stand_in import stand_in_tokenizer

PORTS = {"port": 0, "grpc_port": 0}
PROMPT = list(range(40, 80))


@pytest.fixture
def tokenizer():
    return stand_in_tokenizer({"vocab_size": VOCAB}).pretrained


def tuned(model):
    torch.manual_seed(0)
    settings = {"target_modules": ["q_proj", "down_proj"], "modules_to_save": ["lm_head"], "init_lora_weights": False}
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.5, **settings))
    with torch.no_grad():
        model.get_output_embeddings().modules_to_save["default"].weight.mul_(1.5)
    return model.train()


def own_logprobs(model):
    with torch.no_grad():
        logits = copy.deepcopy(model).eval()(torch.tensor([PROMPT])).logits[0, :-1]
    return logits.float().log_softmax(-1)[range(len(logits)), PROMPT[1:]].tolist()


def served(server, model=""):
    """The runner, and the logprobs of the prompt."""
    with grpc.insecure_channel(server.grpc_address) as channel:
        stub = InferenceServiceStub(channel)
        request = pb.GenerateRequest(model=model, token_ids={"ids": PROMPT}, echo=True, logprobs=0, max_tokens=4)
        echo = stub.Generate(request).echo
        return stub.ListModels(pb.ListModelsRequest()).models[0].runner, [entry.logprob for entry in echo.logprobs[1:]]


def training_state(model):
    """What the next step of training would see and do."""
    torch.manual_seed(1)
    model.zero_grad()
    model(torch.tensor([PROMPT]), labels=torch.tensor([PROMPT])).loss.backward()
    return {
        "gradients": {name: p.grad.tolist() for name, p in model.named_parameters() if p.requires_grad},
        "modes": [module.training for module in model.modules()],
        "inference": [tensor.is_inference() for tensor in (*model.parameters(), *model.buffers())],
        "attention": model.config._attn_implementation,
        "threads": (torch.get_num_threads(), ThreadPoolExecutor(1).submit(torch.get_num_threads).result()),
    }


@pytest.mark.parametrize(("fused", "runner"), [(False, "paged"), (True, "fused")])
def test_a_peft_model_is_served_from_a_running_loop_and_trains_on_unchanged(tokenizer, fused, runner):
    model = tuned(tiny_model("qwen2"))
    model.get_input_embeddings().eval()
    before, expected = training_state(model), own_logprobs(model)

    async def notebook_cell():
        with Server(model, tokenizer, fused=fused, threads=1, **PORTS) as server:
            return served(server)

    assert asyncio.run(notebook_cell()) == (runner, pytest.approx(expected, abs=0.01))
    assert training_state(model) == before


def test_a_qlora_model_in_a_wrapper_is_served_until_the_admin_stops_it(tokenizer, tmp_path):
    save_tiny_model(tmp_path / "base", "qwen2", intermediate_size=128)
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base", quantization_config=nf4, device_map="cpu")
    model = tuned(peft.prepare_model_for_kbit_training(base))
    before, expected = training_state(model), own_logprobs(model)
    log = tmp_path / "requests.jsonl"
    wrapper = SimpleNamespace(model=model, tokenizer=tokenizer)
    server = Server(wrapper, admin_key="key", request_log=log, log_content=True, **PORTS)
    blocked = ThreadPoolExecutor(1).submit(server.start)
    try:
        with pytest.raises(TimeoutError):
            server.wait_until_ready(0)
        server.wait_until_ready(120)
        assert served(server) == ("paged", pytest.approx(expected, abs=0.15))
        with Client(server.grpc_address) as client:
            answer = client.chat("Two\nlines", regex="yes|no")
        urlopen(Request(f"{server.url}/shutdown", b"", {"Authorization": "Bearer key"})).close()
        blocked.result(60)
    finally:
        server.shutdown()
    assert training_state(model) == before

    line = json.loads(log.read_text().splitlines()[1])
    assert (line["model"], line["answers"]) == ("base", [{"text": answer.text}])
    assert line["input"]["chat"]["messages"][0]["content"] == [{"text": "Two\nlines"}]
    assert "Two\nlines" in line["rendered_prompt"]
    assert "yes|no" in line["grammar"]


def test_a_server_that_could_not_start_says_why_and_can_start_later_with_an_adapter(tokenizer, tmp_path):
    model = tiny_model("lfm2_moe")
    under_lora = save_adapter(tmp_path, model, lora(target_modules=["w1", "w2"]))
    assert own_logprobs(under_lora) != pytest.approx(own_logprobs(model), abs=0.02)
    flags = {"name": "mine", "adapter": {"tuned": tmp_path}, "grpc_port": 0}
    with socket.create_server(("127.0.0.1", 0)) as other:
        server = Server(model, tokenizer, port=other.getsockname()[1], **flags)
        with pytest.raises(RuntimeError, match="Cannot listen"):
            server.start()
    with server, grpc.insecure_channel(server.grpc_address) as channel:
        assert served(server) == ("per-sequence", pytest.approx(own_logprobs(model), abs=0.01))
        assert served(server, "tuned")[1] == pytest.approx(own_logprobs(under_lora), abs=0.01)
        assert json.load(urlopen(server.url))["models"] == ["mine", "tuned"]
        error = InferenceServiceStub(channel).UnloadModel.future(pb.UnloadModelRequest()).exception()
        assert error.code() == grpc.StatusCode.PERMISSION_DENIED


def test_what_cannot_be_served_is_refused_at_once(tokenizer):
    model = tiny_model("llama")
    prompted = peft.get_peft_model(
        tiny_model("llama"), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    )
    for arguments, keywords, complaint in [
        (("org/name", tokenizer), {}, "not a loaded transformers model"),
        ((model.model, tokenizer), {}, "give a decoder-only language model"),
        ((prompted, tokenizer), {}, "changes the prompt"),
        ((model,), {}, "tokenizer too"),
        ((model, tokenizer), {"grcp_port": 1}, "Did you mean 'grpc_port'"),
        ((model, tokenizer), {"quantize": "nf4"}, "already loaded"),
        ((tuned(tiny_model("llama")), tokenizer), {"adapter": {"other": "path"}}, "adapter already"),
        ((model, tokenizer), {"port": 70000}, "'port' is wrong"),
    ]:
        with pytest.raises((TypeError, ValueError), match=complaint):
            Server(*arguments, **keywords)


def test_a_script_with_no_guard_runs_once_and_ends_with_its_server_still_up(tmp_path, pytestconfig):
    script = tmp_path / "script.py"
    script.write_text(f"""
import sys
sys.path.insert(0, {str(pytestconfig.rootpath)!r})
from tests.tiny_models import tiny_model
from tokenport import Client, Server
from tokenport_server.text.stand_in import stand_in_tokenizer

server = Server(tiny_model("gpt2"), stand_in_tokenizer({{"vocab_size": {VOCAB}}}).pretrained, port=0, grpc_port=0)
server.start(block=False)
print(Client(server.grpc_address).generate("a", max_tokens=5, ignore_eos=True).usage.completion_tokens)
""")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, "Traceback" in done.stderr) == (0, "5\n", False), done.stderr


def test_the_client_alone_imports_no_server_and_says_what_to_install():
    script = "import sys, tokenport; assert 'torch' not in sys.modules; sys.modules['tokenport_cli'] = None\n"
    done = subprocess.run([sys.executable, "-c", script + "from tokenport import Server"], capture_output=True)
    assert b"ImportError: Server needs the tokenport package" in done.stderr
