"""The manual's pages against the files that they show and link to."""

import re
import subprocess
from pathlib import Path

import pytest

from tests.programs import find_program

ROOT = Path(__file__).parents[1]
PLACES = ("README.md", "CHANGELOG.md", "docs/*.md", "clients/README.md", "clients/*/README.md")
PAGES = {page: page.read_text(encoding="utf-8") for place in PLACES for page in ROOT.glob(place)}
EXAMPLES = sorted(file.name for file in ROOT.glob("examples/*.*"))


def prose(text):
    return re.sub(r"(?ms)^```.*?^```", "", text)


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page.read_text(encoding="utf-8")))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere_and_every_page_is_linked_to():
    targets = set()
    for page, text in PAGES.items():
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(text)):
            targets.add(target := (page.parent / path).resolve() if path else page)
            assert target.exists(), f"{page.name} links to {path}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {path}#{anchor}"
    assert PAGES.keys() - targets <= {ROOT / "README.md"}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_is_shown_as_it_is_and_runs(name, served, capfd):
    code = (ROOT / "examples" / name).read_text(encoding="utf-8")
    assert any(code in text for text in PAGES.values())
    code = code.replace("HuggingFaceTB/SmolLM2-360M-Instruct", served.model)
    ours = {"http://127.0.0.1:8000": served.url, "127.0.0.1:50051": served.grpc_address}
    code, addresses = re.subn("|".join(ours), lambda match: ours[match[0]], code)
    assert addresses, "it would call a default port"
    if name.endswith(".py"):
        exec(code, {})
        assert capfd.readouterr().out.strip()
    else:
        find_program(name.removesuffix(".sh"))
        assert re.search(b'"finish_?[rR]eason"', subprocess.check_output([find_program("sh"), "-ec", code]))
