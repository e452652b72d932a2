"""The key prompt, and the copied code, run as it is copied."""

import json
import os
import subprocess
import sys

import pytest

from tests.gateway.scripted import CITY, HELLO, MODEL, THINKS_AND_CALLS
from tests.playground.acting import alert, ask, send
from tests.playground.test_serving import module_gateway  # noqa: F401
from tests.programs import find_program

pytestmark = pytest.mark.slow

AWKWARD = "It's \"so\" \\n \\\nJSON\n$(echo no) `echo no` $HOME !! ''' {x} %s \x1b[0m \x9b \u2028 naïve 河 🌊\\"


def give_key(page, key):
    page.get_by_label("API key", exact=True).fill(key)
    page.keyboard.press("Enter")


def test_the_key_is_asked_for_until_it_is_right(visit, api):
    page = visit(api.url)
    give_key(page, "wrong")
    assert alert(page) == "That key was refused."
    page.get_by_role("button", name="Cancel").click()
    page.get_by_text("Send a message to be asked").wait_for()
    send(page, "Hi")
    give_key(page, " sesame ")
    page.get_by_text("Hello").wait_for()
    assert page.locator("#model option").text_content() == MODEL
    page.reload()
    assert ask(page, "Hi").inner_text().startswith("Hello")


def comparable(request):
    """Without what the gateway adds, and with JSON texts spaced alike."""
    request.request_id = request.tenant = ""
    request.output_format.json_schema = json.dumps(json.loads(request.output_format.json_schema))
    request.chat.tools[0].parameters = json.dumps(json.loads(request.chat.tools[0].parameters))
    return request


@pytest.mark.parametrize("language", ["curl", "Python", "grpcurl"])
def test_copied_code_sends_what_the_page_sends(visit, api, backend, language, tmp_path):
    if language != "Python":
        find_program(language)
    page = visit(api.url, permissions=["clipboard-read"])
    give_key(page, "sesame")
    page.locator("#model option").wait_for(state="attached")
    schema = CITY | {"description": AWKWARD, "additionalProperties": False}
    tools = [{"name": "weather", "description": AWKWARD, "parameters": schema, "strict": True}]
    typed = {"System prompt": AWKWARD, "JSON Schema": json.dumps(schema), "Tools": json.dumps(tools)}
    for label, text in (typed | {"Temperature": "0.5", "Top k": "3", "Seed": "0", "Thinking budget": "8"}).items():
        page.get_by_label(label, exact=True).fill(text)
    page.get_by_label("Colour tokens").check()
    page.get_by_label("Tool choice").select_option("required")
    backend.script = THINKS_AND_CALLS
    ask(page, AWKWARD).get_by_label("Result of weather").first.fill(AWKWARD)
    backend.script = HELLO
    ask(page, "And then?")

    page.get_by_role("button", name="Copy as").click()
    page.get_by_label(language, exact=True).check()
    page.get_by_role("button", name="Copy", exact=True).click()
    code = page.evaluate("navigator.clipboard.readText()")
    assert "sesame" not in code
    assert not {"\x1b", "\x9b"} & set(code)

    command = [sys.executable, "-"] if language == "Python" else ["sh"]
    env = os.environ | {"TOKENPORT_API_KEY": "sesame"}
    assert b"Hel" in subprocess.check_output(command, input=code.encode(), env=env, cwd=tmp_path, timeout=60)
    _, from_page, from_code = backend.requests
    assert from_code.chat.messages[1].content[0].text == AWKWARD
    assert comparable(from_code) == comparable(from_page)
