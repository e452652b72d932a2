"""Against a real llama-server, which is also the reference for tokens and for quantized files."""

import asyncio
import json
import shutil
from contextlib import closing, contextmanager, nullcontext
from urllib.request import Request, urlopen

import jsonschema
import psutil
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from transformers import AutoModelForCausalLM

import tokenport
from tests.gguf.files import write_model, write_small_model
from tests.processes import SMALL_MODEL, Command
from tests.programs import find_program
from tests.tiny_models import VOCAB, tiny_model
from tests.waiting import wait_until
from tokenport_server.backends.llama.gaps import Gaps
from tokenport_server.backends.llama.server import LlamaServer
from tokenport_server.catalog.load_model import load_model
from tokenport_server.errors import StartupError
from tokenport_server.files.gguf import read_gguf
from tokenport_server.options import EngineOptions, ModelOptions
from tokenport_server.text.gguf_tokenizer import load_gguf_tokenizer

TEXTS = [
    "In 2024, 1234567 people paid $3.50 each.  It's   théir\tchoice!\n\n\n",
    "def f(x):\r\n        return x**2  # 你好，世界 🦙🦙",
    "<|im_start|>user\n I'LL go<|im_end|> \n",
]
PASSAGE = (
    "The lighthouse keeper climbed the 217 steps each evening, trimmed the wick, and wrote the weather in a book that"
    " nobody else would read. In winter the supply boat came only once a month, if the sea allowed it."
)
WEATHER = {
    "name": "get_weather",
    "parameters": {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]},
}


@pytest.fixture(scope="module")
def installed():
    find_program("llama-server")


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_small_model(tmp_path_factory.mktemp("modèles à") / "small.gguf", Type.Q8_0)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny") / "tiny.gguf", tiny_model("llama"))


class Running:
    def __init__(self, command):
        self.command = command
        self.client = tokenport.Client(command.expect(r"gRPC +(\S+:\d+)")[1])

    @property
    def llama(self):
        return next(child for child in self.command.children() if child.name().startswith("llama-server"))

    @property
    def url(self):
        return f"http://127.0.0.1:{self.llama.cmdline()[-1]}"

    @property
    def key(self):
        return self.llama.environ()["LLAMA_API_KEY"]

    def ask(self, route, **body):
        """Go to the llama-server itself."""
        data = json.dumps(body).encode() if body else None
        with urlopen(Request(self.url + route, data, {"Authorization": f"Bearer {self.key}"})) as response:
            return json.load(response)


@contextmanager
def running(path, *flags):
    with Command("model-server", path, "--port", 0, *flags) as command, closing((run := Running(command)).client):
        yield run


@pytest.fixture(scope="module")
def llama(installed, small):
    with running(small, "--engine", "llama.cpp", "--llama-arg=--ctx-size=1024", "--llama-arg=--temp 0.1") as run:
        yield run


@pytest.fixture(scope="module")
def quick(installed, tiny):
    with running(tiny, "--engine", "llama.cpp", "--threads", 1) as run:
        yield run


def refusal(path, **engine):
    options = ModelOptions(name="x", engine=EngineOptions(path=str(path), **engine))
    with pytest.raises(StartupError) as caught:
        asyncio.run(load_model(options, None))
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.slow
def test_tokens_are_llama_cpps_own(llama):
    for text in TEXTS:
        assert llama.client.tokenize(text) == llama.ask("/tokenize", content=text, add_special=True)["tokens"]


def test_sentencepiece_tokens_are_llama_cpps_own(installed, tmp_path):
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += [*"▁ethaion", "th", "▁t", "he", "▁th", "▁the", "▁▁", "▁▁▁▁", "in", "▁a", "at", "on", "▁o", "▁on"]
    tokens += [f"unused{index}" for index in range(VOCAB - len(tokens))]
    types = [2, 3, 3, *[6] * 256, *[1] * (VOCAB - 259)]
    scores = [-float(index * 7 % 23) for index in range(VOCAB)]
    vocabulary = {"model": "llama", "tokens": tokens, "token_type": types, "scores": scores}
    path = write_model(tmp_path / "x.gguf", tiny_model("llama"), vocabulary=vocabulary)
    tokenizer = load_gguf_tokenizer(read_gguf(path))
    with running(path, "--engine", "llama.cpp") as run:
        for text in [*TEXTS, "the hat on a thin     toe", " at</s>the</s> on"]:
            expected = run.ask("/tokenize", content=text, add_special=True)["tokens"]
            assert tokenizer.with_bos(tokenizer.encode(text)) == expected


@pytest.mark.slow
def test_a_chat_uses_the_files_template_and_ends_at_its_end_token(llama):
    answer = llama.client.chat("What is the capital of France? Answer in one word.", temperature=0, max_tokens=40)
    assert "Paris" in answer.text
    assert answer.choices[0].finish_reason == "stop"
    assert [(model.name, model.context_length) for model in llama.client.models()] == [("small", 1024)]
    again = llama.client.chat("What is the capital of France? Answer in one word.", temperature=0, stop="aris")
    assert again.text == answer.text.partition("aris")[0]
    assert again.usage.cached_tokens > 20


def test_choices_differ_and_a_seed_repeats_them(quick):
    first, second = (quick.client.generate("Once", n=2, seed=7, max_tokens=6, temperature=1.5) for _ in range(2))
    assert [choice.token_ids for choice in first.choices] == [choice.token_ids for choice in second.choices]
    assert first.choices[0].token_ids != first.choices[1].token_ids


@pytest.mark.slow
def test_tokens_that_end_inside_a_character_come_with_their_scores(llama):
    prompt = "🦙 龘 🦙 龘 🦙 龘"
    expected = llama.ask("/completion", prompt=prompt, temperature=0, n_predict=5, return_tokens=True)["tokens"]
    (choice,) = llama.client.generate(prompt, temperature=0, max_tokens=5, logprobs=2).choices
    assert choice.token_ids == expected
    assert any(not entry.token.decode(errors="ignore").strip() for entry in choice.logprobs)
    for entry in choice.logprobs:
        assert (entry.token_id, entry.logprob) == (entry.alternatives[0].token_id, entry.alternatives[0].logprob)
        assert len(entry.alternatives) == 2


def test_an_answer_may_hold_bytes_that_are_no_text(quick):
    (choice,) = quick.client.generate("ab", max_tokens=60, seed=1, ignore_eos=True, logprobs=0).choices
    assert len(choice.token_ids) == len(choice.logprobs) == 60
    assert "\ufffd" in choice.text


def test_bytes_that_are_no_text_still_fill_a_gap():
    gaps = Gaps([bytes([byte]) for byte in range(256)])
    assert gaps.fill("é", 1, b"\xa9") == [0xC3]
    assert bytes(gaps.fill("\ufffdab", 2, b"b")).decode(errors="replace") == "\ufffda"


def test_the_end_token_is_held_back_or_passed_over_on_request(quick):
    eager = {"temperature": 0, "max_tokens": 4, "logit_bias": {2: 100}}
    assert quick.client.generate("Hi", **eager).choices[0].token_ids == [2]
    assert quick.client.generate("Hi", ignore_eos=True, **eager).choices[0].token_ids == [2] * 4
    assert quick.client.generate("Hi", min_tokens=2, **eager).choices[0].token_ids.index(2) == 2
    assert quick.client.generate("Hi", max_tokens=0, echo=True).choices[0].finish_reason == "length"


@pytest.mark.parametrize(
    "value",
    [{"enum": ["red", "blue"]}, {"type": "integer", "minimum": 10, "maximum": 90, "multipleOf": 17}],
    ids=["llama.cpp enforces it", "llama.cpp skips a keyword"],
)
def test_a_schema_is_enforced(quick, value):
    schema = {"type": "object", "properties": {"a": value}, "required": ["a"], "additionalProperties": False}
    answer = quick.client.chat("Hello", json_schema=schema, strict=True, temperature=0, max_tokens=200)
    jsonschema.validate(json.loads(answer.text), schema)
    assert answer.choices[0].finish_reason == "stop"


@pytest.mark.slow
def test_a_required_tool_is_called_with_valid_arguments(llama):
    answer = llama.client.chat("Weather in Oslo?", tools=[WEATHER], tool_name="get_weather", temperature=0)
    (call,) = answer.choices[0].tool_calls
    jsonschema.validate(json.loads(call.arguments), WEATHER["parameters"])


@pytest.mark.parametrize("options", [{"echo": True, "logprobs": 1}, {"frequency_penalty": 1}])
def test_what_it_cannot_do_is_refused_by_name(quick, options):
    with pytest.raises(tokenport.TokenportError, match=next(iter(options))):
        next(iter(quick.client.generate_stream("Hi there", **options)))


@pytest.mark.slow
def test_leaving_a_stream_frees_its_slot(llama):
    with llama.client.generate_stream("1, 2, 3,", max_tokens=1000, temperature=0, logit_bias={28: 100}) as stream:
        next(iter(stream))
        wait_until(lambda: any(slot["is_processing"] for slot in llama.ask("/slots")))
    wait_until(lambda: not any(slot["is_processing"] for slot in llama.ask("/slots")))
    assert max(slot["next_token"][0]["n_decoded"] for slot in llama.ask("/slots") if "next_token" in slot) < 1000


@pytest.mark.slow
def test_a_running_server_needs_its_key_and_its_own_file(llama, small, tiny):
    assert "--llama-key" in refusal(tiny, llama_url=llama.url)
    assert "49,152 tokens" in refusal(tiny, llama_url=llama.url, llama_key=llama.key)
    with running(small, "--llama-url", llama.url, "--llama-key", llama.key) as second:
        assert "Paris" in second.client.generate("The capital of France is", temperature=0, max_tokens=2).text
        assert not any(
            "torch" in area.path for area in getattr(psutil.Process(second.command.process.pid), "memory_maps", list)()
        )


def test_bad_options_are_one_line(installed, tiny, monkeypatch):
    assert "--no-such-flag" in refusal(tiny, engine="llama.cpp", llama_args=("--no-such-flag",))
    assert "--dtype" in refusal(tiny, engine="llama.cpp", dtype="float32")
    assert "--engine llama.cpp" in refusal(tiny, llama_args=("--mlock",))
    monkeypatch.setenv("PATH", "")
    assert "llama-server on the PATH" in refusal(tiny, engine="llama.cpp")


def test_a_copy_over_its_file_changes_no_answer(installed, tiny, tmp_path):
    with running(file := shutil.copy(tiny, tmp_path), "--engine", "llama.cpp", "--threads", 1) as run:
        before = run.client.generate("ab", temperature=0, max_tokens=12).text
        shutil.copyfile(write_model(tmp_path / "other.gguf", tiny_model("llama", seed=1)), file)
        assert run.client.generate("ab", temperature=0, max_tokens=12).text == before != ""


def test_it_dies_with_a_killed_parent(installed, tiny):
    with running(tiny, "--engine", "llama.cpp") as run:
        child = run.llama
        run.command.process.kill()
        wait_until(lambda: not child.is_running())


@pytest.mark.parametrize("supervised", [True, False])
def test_its_death_is_a_lost_engine(installed, tiny, supervised):
    async def scenario():
        before = psutil.Process().children(recursive=True)
        engine = EngineOptions(path=str(tiny), engine="llama.cpp")
        if not supervised:
            server = LlamaServer(engine)
            engine = EngineOptions(path=str(tiny), llama_url=server.url, llama_key=server.key)
            while not await asyncio.to_thread(listening, before):  # noqa: ASYNC110
                await asyncio.sleep(0.05)
        model = await load_model(ModelOptions(name="x", engine=engine), None)
        try:
            listening(before).kill()
            await asyncio.wait_for(model.backend.lost(), 20)
        finally:
            await model.backend.close()
            if not supervised:
                await server.stop()

    def listening(before):
        started = (child for child in psutil.Process().children(recursive=True) if child not in before)
        return next((child for child in started if child.net_connections()), None)

    asyncio.run(scenario())


def prompt_logprobs(run, tokens):
    return torch.tensor(
        [entry.logprob for entry in run.client.generate(tokens, max_tokens=0, echo=True, logprobs=0).echo.logprobs[1:]]
    )


@pytest.mark.slow
def test_a_bf16_file_scores_a_prompt_as_float32_transformers_does(tmp_path):
    with running(write_small_model(tmp_path / "small.gguf", Type.BF16)) as run:
        tokens = run.client.tokenize(PASSAGE)
        ours = prompt_logprobs(run, tokens)
        assert run.command.expect(r"Dtype +(.*)\nRunner +(.*)").groups() == ("bfloat16", "fused")
    logits = AutoModelForCausalLM.from_pretrained(SMALL_MODEL, dtype=torch.float32)(torch.tensor([tokens])).logits[0]
    gap = (ours - logits.log_softmax(-1)[range(len(ours)), tokens[1:]]).abs().mean().item()
    print(f"The mean logprob gap is {gap:.4f}")
    assert gap < 0.08


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Type.Q8_0, Type.Q4_0], ids=["Q8_0", "Q4_0"])
def test_a_quantized_file_scores_as_in_llama_cpp(llama, small, tmp_path, kind):
    path = small if kind == Type.Q8_0 else write_small_model(tmp_path / "small.gguf", kind)
    with nullcontext(llama) if path == small else running(path, "--engine", "llama.cpp") as run:
        prompt = run.client.tokenize(PASSAGE)
        (choice,) = run.client.generate(prompt, max_tokens=40, min_tokens=40, seed=1, logprobs=0).choices
    with running(path) as run:
        ours = prompt_logprobs(run, prompt + choice.token_ids)[-40:]
        assert run.command.expect(r"quantized as (.*)\nRunner +(.*)").groups() == (kind.name, "fused")
        assert "widened" not in run.command.output
    gap = (ours - torch.tensor([entry.logprob for entry in choice.logprobs])).abs().mean().item()
    print(f"The mean logprob gap is {gap:.4f}")
    assert gap < 0.12
