import pytest

from tests.tiny_models import tiny_model
from tokenport_server.decoder.contract import CacheLayout, Capacity
from tokenport_server.errors import MemoryShortage, StartupError
from tokenport_server.fallback.own_cache import Continuation, OwnCacheModel
from tokenport_server.options import EngineOptions
from tokenport_server.startup.capacity import plan_capacity

GIB = 2**30
TOKEN = 2**17  # Llama 3 8B's bytes of KV: 8,192 tokens take 1 GiB


def plan(context, free, gpu=False, sequence_bytes=0, layout=None, **options):
    return plan_capacity(
        EngineOptions(path="", **options),
        context,
        layout or CacheLayout(TOKEN),
        free,
        gpu=gpu,
        sequence_bytes=sequence_bytes,
    )


def test_a_cpu_gets_one_context_and_some_spare_blocks(caplog):
    assert plan(8190, 64 * GIB) == Capacity(blocks=256 + 32, context_length=8190, sequences=64, rows=256)
    assert not caplog.text


def test_a_context_is_lowered_to_a_quarter_of_a_cpus_memory(caplog):
    capacity = plan(131072, 4 * GIB)
    assert (capacity.context_length, capacity.blocks) == (8192, 256 + 32)
    assert "from 131,072 to 8,192" in caplog.text


def test_a_gpu_gets_most_of_its_memory():
    assert plan(8192, 60 * GIB, gpu=True) == Capacity(blocks=54 * 256, context_length=8192, sequences=256, rows=8192)


def test_a_gpu_gets_no_more_than_a_full_batch_could_use():
    assert plan(8192, 60 * GIB, gpu=True, max_sequences=4).blocks == 4 * 256


def test_a_given_size_is_kept():
    assert plan(1024, 4 * GIB, kv_cache_bytes=2 * GIB).blocks == 512


def test_a_cache_of_no_blocks_is_refused():
    with pytest.raises(StartupError, match=r"at least 4\.00 MiB") as caught:
        plan(1024, 4 * GIB, kv_cache_bytes=TOKEN)
    assert not isinstance(caught.value, MemoryShortage)  # no other model need make way


@pytest.mark.parametrize("options", [{}, {"kv_cache_bytes": GIB}])
def test_a_cache_that_finds_no_room_is_a_shortage_of_memory(options):
    with pytest.raises(MemoryShortage):
        plan(1024, TOKEN, **options)


STATE = 72 * 2**20  # of a sequence of Qwen3-Next


def test_what_sequences_hold_is_not_given_to_the_cache():
    capacity = plan(8192, 78 * GIB, gpu=True, sequence_bytes=STATE)
    assert (capacity.sequences, capacity.blocks) == (256, 54 * 256)  # they take 18 GiB


def test_fewer_sequences_run_where_their_states_would_crowd_the_cache_out():
    assert plan(8192, 9 * GIB, gpu=True, sequence_bytes=STATE).sequences == 32


def test_sequences_that_were_asked_for_and_do_not_fit_are_refused():
    with pytest.raises(MemoryShortage, match="Lower --max-sequences"):
        plan(8192, 9 * GIB, gpu=True, sequence_bytes=STATE, max_sequences=256)


GEMMA = CacheLayout(full_bytes=TOKEN // 8, window_bytes=5 * TOKEN // 8, window=1024)
HYBRID = CacheLayout(full_bytes=12 * 2**10, state_bytes=19 * 2**20)  # Qwen3.5-0.8B


@pytest.mark.parametrize("gpu", [False, True])
def test_gemma_3_takes_32000_tokens_in_a_third_of_a_cache_that_gives_nothing_back(gpu):
    third = 32_000 * GEMMA.token_bytes // 3
    capacity = plan(32_000, 60 * GIB, gpu, layout=GEMMA, kv_cache_bytes=third)
    assert capacity.context_length == 32_000
    assert third - GEMMA.token_bytes * 32 < GEMMA.bytes_of(capacity) <= third


def test_a_model_whose_layers_all_have_a_window_takes_any_length_in_a_small_cache():
    capacity = plan(32_768, 60 * GIB, layout=CacheLayout(0, TOKEN, 4096), kv_cache_bytes=GIB)
    assert (capacity.context_length, capacity.window_blocks) == (32_768, 256)


@pytest.mark.parametrize(("context", "size"), [(1024, GIB), (32_000, GIB // 16)])
def test_a_window_that_would_give_nothing_back_has_no_blocks_of_its_own(context, size):
    assert plan(context, 60 * GIB, layout=GEMMA, kv_cache_bytes=size).window_blocks == 0


def test_states_leave_half_of_the_cache_to_blocks_and_limit_the_sequences(caplog):
    capacity = plan(262_144, 8 * GIB, layout=HYBRID, max_sequences=64)
    assert (capacity.states, capacity.sequences) == (53, 19)
    assert capacity.blocks * 32 * HYBRID.full_bytes > GIB
    assert HYBRID.bytes_of(capacity) <= 2 * GIB + 1024 * HYBRID.full_bytes  # with the spare blocks
    assert "At most 19 sequences" in caplog.text


def test_a_cache_too_small_for_one_sequences_states_is_refused():
    with pytest.raises(StartupError, match=r"at least 76\.\d+ MiB"):
        plan(1024, 8 * GIB, layout=HYBRID, kv_cache_bytes=3 * HYBRID.state_bytes)


@pytest.mark.parametrize(
    ("name", "values"),
    [("llama", 0), ("lfm2", 64 * 3), ("mamba", 2 * 96 * (4 + 8))],  # layers * channels * (history + state)
)
def test_the_state_of_a_models_own_cache_is_measured_apart_from_its_keys_and_values(name, values):
    assert OwnCacheModel(tiny_model(name), Continuation.CHUNKS).measure_cache()[1] == 4 * values
