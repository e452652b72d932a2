import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_grpo_loop_raises_its_reward():
    example = Path(__file__).parents[2] / "examples/training/grpo.py"
    output = subprocess.check_output([sys.executable, example], text=True)
    print(output)
    rewards = list(map(float, re.findall(r"reward (\S+)", output)))
    assert sum(rewards[-3:]) / 3 > sum(rewards[:3]) / 3 + 0.1
