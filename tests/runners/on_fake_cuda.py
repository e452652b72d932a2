"""The whole device path, from the load to the draw, on a GPU that is not there. test_fake_cuda.py runs this file."""

import json
import weakref
from collections import Counter
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from transformers import modeling_utils

from tests.decoder.cases import CASES, case_model
from tests.runners.driving import random_tokens, start
from tests.runners.fake_cuda import FakeGpu
from tests.tiny_models import VOCAB, tiny_model
from tokenport_server.backends.worker import make_engine
from tokenport_server.decoder.device import DeviceDecoder
from tokenport_server.engine.messages import Sampling, TokenMade, TokenRequest, Vocabulary
from tokenport_server.errors import MemoryShortage, StartupError
from tokenport_server.kernels.triton import rowwise
from tokenport_server.runners import graphs
from tokenport_server.startup import loading, probe
from tokenport_server.weights.lora import LowRank

SAMPLINGS = [
    Sampling(temperature=0),
    Sampling(min_p=0.1),
    Sampling(top_k=4, top_p=0.9, presence_penalty=1, logit_bias={7: 1.0}),
]
QUICK = ["llama", "gpt_oss", "gemma4_text"]
CONFIGS = Path(__file__).parents[2] / "benchmarks/configs"


@pytest.fixture(scope="session")
def installed():
    gpu = FakeGpu()
    gpu.install()
    return gpu


@pytest.fixture
def gpu(installed, monkeypatch):
    # The check at load takes its steps, but has no values to compare.
    monkeypatch.setattr(probe.Probe, "_check", lambda self, forward: [forward(spans) for spans in self._steps()])
    monkeypatch.setattr(graphs, "_bucket_sizes", lambda most: sorted({1, 2, most}))  # where the kernels change
    monkeypatch.setattr(loading._log, "warning", pytest.fail)  # of a slower runner
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # transformers' threads would not see the fake GPU
    installed.reset()
    return installed


@pytest.fixture
def started(gpu, tmp_path, monkeypatch):
    """Gives a function that starts a case on the GPU, or one of the benchmarks' configs."""

    def begin(name="llama", fields=None, runner="fused", **options):
        if name in CASES:
            case_model(name, dtype=torch.bfloat16, **fields or {}).save_pretrained(tmp_path)
        else:
            config = json.loads((CONFIGS / name / "config.json").read_text())
            (tmp_path / "config.json").write_text(json.dumps(config | fields))
        settings = {"device": "cuda", "max_sequences": 8, "step_tokens": 384, "runner": runner} | options
        with gpu, monkeypatch.context() as patch:
            if options.get("random_weights"):  # a fake tensor ignores its generator
                patch.setattr(torch, "Generator", lambda _: torch.default_generator.clone_state())
            begun = start(tmp_path, **settings)
        assert (begun.info.device, begun.info.runner) == ("cuda:0", runner)
        return begun

    return begin


def new_engine(begun):
    return make_engine(begun, Vocabulary(VOCAB))


def request(length, number=0, **fields):
    fields = {"max_tokens": 3 + number % 4, "sampling": SAMPLINGS[number % 3], "choices": {0: []}} | fields
    return TokenRequest(prompt=random_tokens(length, number), **fields)


def serve(gpu, engine, requests):
    """The last event of each request."""
    gpu.serving, ends = True, {}
    with gpu:
        for number, each in enumerate(requests):
            engine.add(number, each)
        while engine.busy:
            ends |= {number: event for number, event in engine.step() if isinstance(event, TokenMade)}
    return [ends[number] for number in range(len(requests))]


def assert_serves_a_crowd(gpu, begun, **fields):
    lengths = [3, 400, 33, 129, *[9] * 7]
    requests = [request(n, i, logprobs=2 if i % 2 else None, min_tokens=i % 3, **fields) for i, n in enumerate(lengths)]
    requests += [request(20, 12, logprobs=1, score_prompt=True), request(2, 13, max_tokens=16)]  # the last is drafted
    assert {event.finish for event in serve(gpu, new_engine(begun), requests)} == {"length"}
    assert not Counter(gpu.faults)


@pytest.mark.parametrize("name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in CASES])
def test_every_case_is_served_with_no_fault(gpu, started, name):
    assert_serves_a_crowd(gpu, started(name))
    assert gpu.replayed


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"quantize": "q4"},
        {"quantize": "fp8"},
        {"repeatable": True},
        {"random_weights": True},
        {"kv_cache_dtype": "fp8"},
    ],
    ids=lambda options: "-".join(map(str, *options.items())),
)
@pytest.mark.parametrize("name", ["glm4_moe", "qwen3_next"])
def test_each_option_is_served_with_no_fault(gpu, started, name, options):
    assert_serves_a_crowd(gpu, started(name, {"tie_word_embeddings": True}, **options))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *(("llama-3.1-8b", each) for each in ({}, {"quantize": "fp8"}, {"quantize": "q4"}, {"repeatable": True})),
        ("qwen3-30b-a3b", {}),
        ("qwen3.5-9b", {}),
    ],
    ids=str,
)
def test_what_make_gpu_times_is_served_with_no_fault_at_its_real_widths(gpu, started, monkeypatch, name, options):
    small_probe = probe.Probe(tiny_model("llama"), None)  # transformers' own layers would take gigabytes
    monkeypatch.setattr(loading, "reference_probe", lambda *_: small_probe)
    layers = {"num_hidden_layers": 2, "full_attention_interval": 2} if "3.5" in name else {"num_hidden_layers": 1}
    begun = started(name, layers, random_weights=True, max_sequences=256, step_tokens=8192, **options)
    ends = serve(gpu, new_engine(begun), [request(70, number, sampling=Sampling()) for number in range(256)])
    assert {event.finish for event in ends} == {"length"}
    assert gpu.replayed
    assert not Counter(gpu.faults)


@pytest.mark.slow
def test_the_paged_runner_is_served_with_no_fault_and_no_code_from_the_hub(gpu, started, monkeypatch):
    monkeypatch.setattr(modeling_utils, "kernelize", lambda *_, **__: pytest.fail("kernelized"), raising=False)
    assert_serves_a_crowd(gpu, started(runner="paged"))


def decode_graph(gpu, begun, streams, **fields):
    """The graph that a step of so many answers replays. Outside it, only the draw launches anything."""
    engine = new_engine(begun)
    gpu.serving = True
    with gpu:
        for number in range(streams):
            engine.add(number, request(5, number, max_tokens=9, sampling=Sampling(), **fields))
        engine.step()
        gpu.launches.clear()
        gpu.replayed.clear()
        engine.step()
    (graph,) = gpu.replayed
    assert gpu.launches == ["_race"]
    assert not Counter(gpu.faults)
    return graph


def test_one_row_of_llama_takes_seven_launches_a_layer(gpu, started):
    layer = ["_multiply", "_rope_store", "_attend", "_merge", "_multiply", "_multiply", "_multiply"]
    assert decode_graph(gpu, started(speculation=False), 1).launches == [*layer, *layer, "_multiply"]


def test_a_step_of_a_mixture_with_adapters_is_one_graph_and_they_come_and_go_under_it(gpu, started):
    begun = started("mixtral", speculation=False)

    def set_adapter(slot, rank):
        term = LowRank(torch.ones(rank, 64), torch.ones(64, rank))
        gpu.serving = False
        with gpu:
            begun.adapters._set(slot, {"model.layers.1.self_attn.o_proj": term} if rank else {})
        begun.adapters.slots[str(slot)] = slot

    set_adapter(1, 4)
    first = decode_graph(gpu, begun, 5, adapter="1")
    assert {"_route", "_group", "_multiply_tile", "_shrink", "_expand"} <= set(first.launches)
    set_adapter(1, 0)
    set_adapter(2, 8)
    assert decode_graph(gpu, begun, 5, adapter="2") is first
    set_adapter(9, 32)
    assert decode_graph(gpu, begun, 5, adapter="2") is not first
    assert_serves_a_crowd(gpu, begun, adapter="9")


@pytest.mark.parametrize(
    ("most", "options", "advice"),
    [
        (2**10, {}, "for the weights. Free some, give --quantize"),
        (2**20, {"kv_cache_bytes": 2**24}, "for the KV cache .* Lower --kv-cache-size"),
        (2**20, {"kv_cache_bytes": 2**20, "step_tokens": 4096}, "for the largest step. Lower --step-tokens"),
    ],
)
def test_too_little_memory_at_the_start_names_the_setting(gpu, started, most, options, advice):
    gpu.largest_tensor = most
    with pytest.raises(MemoryShortage, match=advice):
        started(**options)


def test_the_trial_gives_its_memory_back_before_the_whole_model_is_read(started, monkeypatch):
    built, alive, build = [], [], DeviceDecoder.__init__

    def note(decoder, *arguments):
        alive.append([each for each in built if each()])
        built.append(weakref.ref(decoder))
        build(decoder, *arguments)

    monkeypatch.setattr(DeviceDecoder, "__init__", note)
    started()
    assert alive == [[], []]


def test_too_little_memory_in_a_step_names_the_setting_and_fails_no_other_request(gpu, started, caplog):
    engine = new_engine(started())
    gpu.largest_tensor = 2**15
    large, small = serve(gpu, engine, [request(300), request(5)])
    assert "ran out of memory on this request. Lower the server's --step-tokens" in large.error
    assert small.finish == "length"
    assert caplog.text.count("A step ran out of memory") == 1


def test_a_device_fault_ends_the_engine_and_fails_no_request(gpu, started):
    engine, events = new_engine(started()), []
    with gpu:
        for number in range(3):
            engine.add(number, request(5, number, max_tokens=50))
        engine.step()
        gpu.broken = True
        with pytest.raises(RuntimeError, match="trivial"):
            events.extend(event for _ in range(9) for event in engine.step())
    assert not any(getattr(event, "finish", None) for _, event in events)


def test_repeatable_is_refused_where_it_would_not_hold(started):
    with pytest.raises(StartupError, match="runs on the per-sequence runner"):
        started(runner="per-sequence", repeatable=True, device="cpu")


def capture_on_a_used_stream(x):
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        x @ x.T
    with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream):
        x @ x.T


@pytest.mark.parametrize(
    ("mistake", "fault"),
    [
        (lambda x: x.cpu(), "a copy to the host waits"),
        (lambda x: x.sum().item(), "waits for the device"),
        (lambda x: torch.ones(2).to(x.device, non_blocking=True), "a copy to the device waits"),
        (lambda x: x[torch.arange(2)], "a tensor of the host's"),
        (lambda x: x @ x.float().T, "mixes dtypes"),
        (lambda x: rowwise.mean_squares(x.half(), (2, 2), (2, 2)), "qkv is torch.float16"),
        (lambda x: rowwise.mean_squares(x, (1, 2), (2, 2)), "compiled late"),
        (capture_on_a_used_stream, "may destroy another graph"),
        (capture_on_a_used_stream, "workspace may lie outside"),
    ],
)
def test_the_fake_gpu_notices(gpu, mistake, fault):
    gpu.serving = True
    with gpu, torch.inference_mode():
        mistake(torch.empty(3, 4, dtype=torch.bfloat16, device="cuda"))
    assert any(fault in each for each in gpu.faults)


@triton.jit
def _changes_a_type_in_a_loop(x):
    total = 0
    for index in range(4):
        total += tl.load(x + index)
    tl.store(x, total)


def test_the_fake_gpu_refuses_a_kernel_that_only_the_interpreter_would_take(gpu):
    with gpu, pytest.raises(triton.CompilationError, match="Loop-carried"):
        _changes_a_type_in_a_loop[(1,)](torch.empty(4, device="cuda"))
