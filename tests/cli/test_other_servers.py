import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from tokenport_cli.config import read_config
from tokenport_cli.main import main
from tokenport_cli.other_servers import INSTEAD
from tokenport_cli.serve import serve

PAGE = (Path(__file__).parents[2] / "docs" / "switching.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(("ours", "theirs"), INSTEAD.items())
def test_another_servers_flag_gets_an_error_that_names_ours(ours, theirs):
    assert set(re.findall(r"--[\w-]+", ours)) <= {name for flag in serve.params for name in flag.opts}
    for flag in theirs.split():
        result = CliRunner().invoke(main, ["serve", "org/name", flag, "8"])
        assert result.exit_code == 2
        assert f"{flag} is another server's flag. In its place, give {ours}." in result.stderr
        assert f"`{flag}`" in PAGE


def test_so_does_its_spelling_with_underscores_and_in_a_config_file(tmp_path):
    assert "--context-length" in CliRunner().invoke(main, ["model-server", "m", "--max_model_len=8"]).stderr
    (tmp_path / "m.toml").write_text('[models.a]\nmodel = "m"\nmax_model_len = 8')
    with pytest.raises(ValueError, match="--context-length"):
        read_config(tmp_path / "m.toml")
