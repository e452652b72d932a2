"""What a llama-server of our own is started with."""

import os

import pytest

from tokenport_server.backends.llama.server import _flags
from tokenport_server.options import EngineOptions


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [("cpu", "none"), ("cuda", "CUDA0"), ("cuda:1", "CUDA1"), ("mps", "MTL0"), ("Vulkan1", "Vulkan1")],
)
def test_a_device_gets_the_name_that_llama_cpp_has_for_it(ours, theirs):
    assert _flags(EngineOptions(path="m.gguf", device=ours))[-2:] == ["--device", theirs]


def test_a_path_in_a_flag_may_start_at_the_home_folder():
    options = EngineOptions(path="m.gguf", llama_args=("--log-file=~/llama.log",))
    assert _flags(options)[-2:] == ["--log-file", os.path.expanduser("~/llama.log")]
