"""What a reload keeps."""

import json
import re

import pytest

from tests.gateway.scripted import CITY, HANG, HELLO, MODEL, STOP, THINKS_AND_CALLS
from tests.playground.acting import alert, ask, send
from tokenport.v1 import inference_pb2 as pb

pytestmark = pytest.mark.slow


def attach(page, size):
    page.locator("#image-files").set_input_files({"name": "cat.png", "mimeType": "image/png", "buffer": bytes(size)})
    page.get_by_label("Remove cat.png").wait_for()


def reload(page):
    page.reload()
    page.locator("#model option").first.wait_for(state="attached")


def test_the_chat_the_settings_and_the_draft_are_kept(visit, api, backend):
    backend.kinds = {"first": pb.MODEL_KIND_GENERATION, MODEL: pb.MODEL_KIND_GENERATION}
    page = visit(api.url)
    page.get_by_label("Model", exact=True).select_option(MODEL)
    typed = {"System prompt": "Be brief.", "Top k": "4", "Tools": json.dumps([{"name": "weather", "parameters": CITY}])}
    for label, text in typed.items():
        page.get_by_label(label).fill(text)
    page.get_by_label("Colour tokens").check()
    page.get_by_label("Tool choice").select_option("required")
    backend.script = [pb.Choice(text="Hi", logprobs=[{"token": b"Hi", "logprob": -1}], finish_reason=STOP)]
    attach(page, 30)
    ask(page, "One\n  two")
    backend.script = THINKS_AND_CALLS
    ask(page, "Weather?").get_by_label("Result of weather").first.fill("snow")
    page.get_by_label("Message").fill("Half a tho")
    attach(page, 60)

    def seen():
        page.get_by_role("button", name="Copy as").click()
        page.locator("#code").wait_for()
        code = page.locator("#code").input_value()
        page.keyboard.press("Escape")
        return page.locator("#turns").inner_text(), page.get_by_label("Tokens", exact=True).count(), code

    before = seen()
    assert all(words in before[2] for words in (MODEL, "Be brief.", "snow", "Half a tho", "required", "A" * 80))
    for _ in range(2):
        reload(page)
        assert seen() == before

    backend.script = HELLO
    page.get_by_label("Result of weather").last.fill("fog")
    page.get_by_role("button", name="Send results").click()
    page.get_by_text("Hello").wait_for()
    assert [turn.content[0].text for turn in backend.requests[-1].chat.messages[-2:]] == ["snow", "fog"]
    page.get_by_role("button", name="New chat").click()
    reload(page)
    assert (page.locator("article").count(), page.get_by_label("Top k").input_value()) == (0, "4")


def test_a_reload_in_mid_answer_is_a_stop(page, backend):
    backend.script = [HELLO[0], HANG]
    send(page, "One")
    page.get_by_text("Hel", exact=True).wait_for()
    reload(page)
    assert re.fullmatch(r"One\s+Hel\s.*Stopped", page.locator("#turns").inner_text(), re.S)
    backend.reset()
    backend.script = [HANG]
    send(page, "Two")
    backend.hanging.get(timeout=15)
    reload(page)
    assert (page.locator("article").count(), page.get_by_label("Message").input_value()) == (2, "Two")


def test_images_too_large_to_keep_do_not_take_the_text_with_them(page):
    attach(page, 6 * 2**20)
    page.get_by_label("Message").fill("Look")
    reload(page)
    assert page.get_by_label("Message").input_value() == "Look"
    assert "without its images" in alert(page)
