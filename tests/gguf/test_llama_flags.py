"""What a llama-server of our own is started with."""

import asyncio
import os

import pytest

from tokenport_server.backends.llama.server import _flags
from tokenport_server.catalog.fingerprint import ModelFiles
from tokenport_server.options import EngineInfo, EngineOptions


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [("cpu", "none"), ("cuda", "CUDA0"), ("cuda:1", "CUDA1"), ("mps", "MTL0"), ("Vulkan1", "Vulkan1")],
)
def test_a_device_gets_the_name_that_llama_cpp_has_for_it(ours, theirs):
    assert _flags(EngineOptions(path="m.gguf", device=ours))[-2:] == ["--device", theirs]


def test_a_path_in_a_flag_may_start_at_the_home_folder():
    options = EngineOptions(path="m.gguf", llama_args=("--log-file=~/llama.log",))
    assert _flags(options)[-2:] == ["--log-file", os.path.expanduser("~/llama.log")]


@pytest.mark.parametrize("argument", ["--lora=~/a.gguf", "--lora-scaled {home}/b.gguf:1,{home}/a.gguf:0.5"])
def test_the_files_in_a_flag_count_in_the_fingerprint(tmp_path, monkeypatch, argument):
    async def fingerprint(content):
        (tmp_path / "a.gguf").write_text(content)
        files = ModelFiles([], EngineOptions(path="", llama_args=(argument.format(home=tmp_path),)))
        sizes = dict.fromkeys(("context_length", "vocab_size", "kv_cache_tokens", "kv_cache_bytes"), 1)
        return await files.fingerprint(EngineInfo(device="cpu", dtype="", runner="llama.cpp", **sizes), "")

    monkeypatch.setenv("HOME", str(tmp_path))
    assert asyncio.run(fingerprint("one")) != asyncio.run(fingerprint("another"))
