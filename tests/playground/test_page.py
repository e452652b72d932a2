"""The page in a real Chromium, before a real gateway and a scripted model server."""

import json
import math
import re

import pytest

from tests.gateway.scripted import CITY, CRASH, HANG, HELLO, LENGTH, MODEL, STOP, THINKS_AND_CALLS, Failure
from tests.images.pictures import drawn, saved
from tests.playground.acting import alert, ask, send
from tokenport.v1 import inference_pb2 as pb

pytestmark = pytest.mark.slow

MARKUP = "<script>window.ran = 1</script> <img src=x onerror='window.ran = 1'>"


def says(text):
    return [*(pb.Choice(text=text[i : i + 7]) for i in range(0, len(text), 7)), pb.Choice(finish_reason=STOP)]


def turns(request):
    return [(turn.role, "".join(part.text for part in turn.content)) for turn in request.chat.messages]


def test_an_attached_image_is_shown_and_sent_and_comes_back_if_it_is_refused(page, backend):
    files = [{"name": f"{seed}.png", "mimeType": "image/png", "buffer": saved(drawn(seed=seed))} for seed in (0, 1)]
    with page.expect_file_chooser() as chooser:
        page.get_by_label("Attach an image").click()
    chooser.value.set_files(files)
    page.get_by_label("Remove 0.png").click()
    backend.script = [Failure()]
    send(page, "What is it?")
    assert "The script says no." in alert(page)
    page.get_by_label("Remove 1.png").wait_for()

    backend.script = HELLO
    ask(page, "What is it?")
    image, text = backend.requests[-1].chat.messages[0].content
    assert (image.image.data, text.text) == (files[1]["buffer"], "What is it?")
    assert page.locator(".user img").evaluate("image => image.naturalWidth") == 90
    assert not page.locator("#attached img").count()


@pytest.mark.parametrize("by_keyboard", [False, True])
def test_an_answer_streams_until_it_is_stopped(page, backend, by_keyboard):
    backend.script = [pb.Choice(text="The **Nile**"), HANG]
    if by_keyboard:
        for key in ("A", "Shift+Enter", "B", "Enter"):
            page.keyboard.press(key)
    else:
        send(page, "A\nB")
    assert page.locator(".assistant[aria-busy=true] strong").inner_text() == "Nile"
    assert backend.cancelled.empty()
    page.keyboard.press("Escape") if by_keyboard else page.get_by_role("button", name="Stop").click()
    backend.cancelled.get(timeout=5)
    page.get_by_text("Stopped").wait_for()

    backend.script = HELLO
    assert re.fullmatch(r"Hello\s+First token in \d+ ms( · [\d.]+ tokens/s)? · 3 tokens", ask(page, "C").inner_text())
    said = [(pb.ROLE_USER, "A\nB"), (pb.ROLE_ASSISTANT, "The **Nile**"), (pb.ROLE_USER, "C")]
    assert turns(backend.requests[-1]) == said

    page.get_by_role("button", name="New chat").click()
    ask(page, "D")
    assert turns(backend.requests[-1]) == [(pb.ROLE_USER, "D")]


def test_typing_on_does_not_stop_an_answer_or_send_half_a_word(page, backend):
    backend.script = [HELLO[0], HANG]
    send(page, "Hi")
    page.get_by_text("Hel", exact=True).wait_for()
    page.keyboard.type("and then")
    box = page.get_by_label("Message")
    composing = [{"isComposing": True}, {"keyCode": 229}]
    for mark in composing:
        box.dispatch_event("keydown", {"key": "Escape", **mark})
    assert (box.input_value(), page.get_by_role("button", name="Stop").is_visible()) == ("and then", True)
    page.keyboard.press("Escape")
    page.get_by_text("Stopped").wait_for()
    for mark in composing:
        box.dispatch_event("keydown", {"key": "Enter", **mark})
    assert box.input_value() == "and then"


def test_a_stop_before_the_first_token_gives_the_message_back(page, backend):
    backend.script = [HANG]
    send(page, "Hi")
    backend.hanging.get(timeout=15)
    page.get_by_role("button", name="Stop").click()
    page.locator("#welcome").wait_for()
    assert page.locator("#message:focus").input_value() == "Hi"


def test_only_models_that_may_chat_are_offered(visit, api, backend):
    backend.kinds = {"vectors": pb.MODEL_KIND_EMBEDDING, "scores": pb.MODEL_KIND_RERANKING}
    page = visit(api.url)
    assert alert(page) == "vectors is for embedding. This server has no model to chat with."
    backend.kinds |= {"unloaded": pb.MODEL_KIND_UNSPECIFIED, MODEL: pb.MODEL_KIND_GENERATION}
    page.reload()
    page.get_by_label("Model", exact=True).select_option(MODEL)
    assert page.locator("#model option").all_text_contents() == ["unloaded", MODEL]


def test_a_key_with_no_served_model_is_told_so(visit, api, backend):
    backend.kinds = {}
    assert alert(visit(api.url)) == "This server has no model that this key may use."


def test_markup_stays_text_wherever_it_is_written(page, backend):
    text = f"{MARKUP}\n\nInline {MARKUP}\n\n- {MARKUP}\n\n| a |\n|---|\n| {MARKUP} |\n\n```\n{MARKUP}\n```"
    call = {"id": "c", "name": MARKUP, "arguments": MARKUP}
    backend.script = [pb.Choice(reasoning=MARKUP, tool_calls=[call]), *says(text)]
    assert ask(page, MARKUP).text_content().count(MARKUP) == 8
    assert page.locator(".user").inner_text() == MARKUP
    assert page.locator("#turns script, #turns img").count() == 0
    assert page.evaluate("window.ran") is None


def test_markdown_is_drawn_but_fetches_nothing_and_links_only_to_the_web(page, backend, api):
    backend.script = says(
        "# Title\n3. *one* &amp; `a &amp; b`\n4. ~~two~~\n\n> quote\n\n| a | b |\n|---|--:|\n| 1 | 2 |\n\n"
        f"![cat]({api.url}/cat.png) [mail](mailto:a@b.example) [late][r] [![badge](http://b.example/i)][r] "
        "[a](javascript:alert(1)) [b](JaVa&#115;cript:alert(1)) [c](data:text/html,x) [d](/shutdown) <vbscript:x>"
        "\n\n[r]: https://b.example/?a&amp;b"
    )
    answer = ask(page, "Hi")
    assert answer.locator("h2, ol[start='3'] li, blockquote, td.right").all_inner_texts() == [
        *("Title", "one & a &amp; b", "two", "quote", "2")
    ]
    links = answer.locator("a").evaluate_all("links => links.map(link => link.href)")
    assert links == [f"{api.url}/cat.png", "mailto:a@b.example", *["https://b.example/?a&b"] * 2]
    assert answer.locator("img").count() == 0


@pytest.mark.parametrize(
    "code",
    [
        "class A:\n    def __init__(self, *args):\n        pass\n\n    # two\n    def b(self):\n        return 1\nA()",
        "for x in y:\n  # each\n  print(x)",
        "func f() {\n\tif a {\n\t\treturn\n\t}\n\n\tb()\n}",
        "    x = 1\n      y = 2",
    ],
)
def test_unfenced_code_keeps_its_indentation(page, backend, code):
    backend.script = says(f"*Here*:\n\n{code}\n\n1. Run\n   if a:\n       b()\n- Then\n    **rest**")
    answer = ask(page, "Hi")
    assert answer.locator("pre").all_inner_texts() == [code, "Run\nif a:\n    b()"]
    assert answer.locator("em, strong").all_inner_texts() == ["Here", "rest"]


def test_markdown_too_deep_to_parse_is_shown_as_it_is(page, backend):
    backend.script = [pb.Choice(text=">" * 20_000 + " deep", finish_reason=LENGTH)]
    assert re.search(r"> deep\s+First token.*Cut off", ask(page, "Hi").inner_text())


def test_settings_reach_the_model(page, backend):
    typed = {"System prompt": "Be brief.", "Temperature": "0", "Max tokens": "9", "Top k": "4", "Seed": "-7"}
    for label, text in (typed | {"JSON Schema": "\ufeff" + json.dumps(CITY)}).items():
        page.get_by_label(label).fill(text)
    backend.script = says('{"city": "*Oslo*"}')
    assert ask(page, "Hi").locator("pre").inner_text() == '{"city": "*Oslo*"}'
    (request,) = backend.requests
    assert turns(request) == [(pb.ROLE_SYSTEM, "Be brief."), (pb.ROLE_USER, "Hi")]
    assert (request.model, request.max_tokens, request.top_k, request.seed) == (MODEL, 9, 4, -7)
    assert [request.HasField(name) for name in ("temperature", "top_p", "logprobs")] == [True, False, False]
    assert json.loads(request.output_format.json_schema) == CITY


def test_a_wrong_setting_is_named_and_nothing_is_sent(page, backend):
    for label, text in {"JSON Schema": "{", "Tools": "[null]", "Top p": "2"}.items():
        page.get_by_label(label, exact=True).fill(text)
        send(page, "Hi")
        assert alert(page).startswith(f"{label}: ")
        page.get_by_label(label, exact=True).fill("")
    assert not backend.requests


def test_reasoning_is_folded_and_tool_calls_take_results(page, backend):
    page.get_by_label("Tools").fill(json.dumps([{"name": "weather", "parameters": CITY}]))
    backend.script = THINKS_AND_CALLS
    answer = ask(page, "Weather?")
    assert not answer.get_by_text("Hmm.").is_visible()
    answer.get_by_text("Reasoning").click()
    assert answer.get_by_text("Hmm.").is_visible()
    assert answer.locator(".call pre").all_inner_texts() == ['{"city": "Oslo"}', '{"city": "Lima"}']

    backend.script = HELLO
    for box, result in zip(answer.get_by_label("Result of weather").all(), ("snow", "fog"), strict=True):
        box.fill(result)
    page.get_by_role("button", name="Send results").press("Enter")
    page.get_by_text("Hello").wait_for()
    assert page.evaluate("document.activeElement.id") == "message"
    chat = backend.requests[-1].chat
    assert json.loads(chat.tools[0].parameters) == CITY
    assert ([call.id for call in chat.messages[1].tool_calls], chat.messages[1].reasoning) == (["c1", "c2"], "Hmm.")
    assert [(turn.tool_call_id, turn.content[0].text) for turn in chat.messages[2:]] == [("c1", "snow"), ("c2", "fog")]


def test_a_forced_call_is_answered_in_text_once_it_has_its_results(page, backend):
    page.get_by_label("Tools").fill(json.dumps([{"name": "weather", "parameters": CITY}]))
    page.get_by_label("Tool choice").select_option("required")
    backend.script = THINKS_AND_CALLS
    for box in ask(page, "Weather?").get_by_label("Result of weather").all():
        box.fill("snow")
    backend.script = HELLO
    page.get_by_role("button", name="Send results").click()
    page.locator(".assistant[aria-busy=false]").nth(1).wait_for()
    ask(page, "And tomorrow?")
    forced, in_text = pb.TOOL_CHOICE_REQUIRED, pb.TOOL_CHOICE_NONE
    assert [request.chat.tool_choice for request in backend.requests] == [forced, in_text, forced]


@pytest.mark.parametrize("ending", [pb.Choice(finish_reason=LENGTH), HANG])
def test_a_finished_call_takes_its_result_though_the_next_was_cut_off_or_stopped(page, backend, ending):
    page.get_by_label("Tools").fill(json.dumps([{"name": "weather", "parameters": CITY}]))
    backend.script = [*THINKS_AND_CALLS[:-1], ending]
    send(page, "Weather?")
    page.locator(".call").nth(1).wait_for()
    page.keyboard.press("Escape")
    page.get_by_label("Result of weather").fill("snow")  # it fails if there are two
    backend.script = HELLO
    page.get_by_role("button", name="Send results").click()
    page.get_by_text("Hello").wait_for()
    _, called, result = backend.requests[-1].chat.messages
    assert ([call.id for call in called.tool_calls], result.tool_call_id) == (["c1"], "c1")


def test_tokens_are_coloured_by_probability(page, backend):
    chances = {b"<b>": 0.95, b" caf\xc3": 0.5, b"\xa9": 0.02}
    other = [{"token": b"No", "logprob": math.log(0.04)}]
    entries = [{"token": token, "logprob": math.log(p), "alternatives": other} for token, p in chances.items()]
    backend.script = [pb.Choice(text="<b> café", logprobs=entries, finish_reason=STOP)]
    page.get_by_label("Colour tokens").check()
    answer = ask(page, "Hi")
    tokens = answer.get_by_label("Tokens")
    assert (tokens.inner_text(), backend.requests[0].logprobs) == ("<b> café", 5)
    colours = "spans => spans.map(span => getComputedStyle(span).backgroundColor)"
    legend = page.locator(".legend span").evaluate_all(colours)
    assert [legend.index(colour) for colour in tokens.locator("span").evaluate_all(colours)] == [4, 2, 0]
    page.mouse.move(0, 0)
    tokens.press("ArrowRight")
    assert answer.get_by_role("status").inner_text() == '"<b>"\xa095.0% · "No"\xa04.0%'
    page.get_by_label("Colour tokens").uncheck()
    assert (tokens.is_visible(), answer.locator(".markdown").is_visible()) == (False, True)


def test_any_token_of_a_long_answer_can_be_pointed_at_and_read_about(page, backend):
    tokens = [b"\xe6", b"\xb2\xb3", b"\n", *[b"line\n"] * 100]
    entries = [{"token": token, "logprob": -1} for token in tokens]
    entries.append({"token": b"</s>", "logprob": -1, "control": True})
    backend.script = [pb.Choice(text=b"".join(tokens).decode(), logprobs=entries, finish_reason=STOP)]
    page.get_by_label("Colour tokens").check()
    answer = ask(page, "Hi")
    assert answer.get_by_label("Tokens").text_content() == backend.script[0].text
    for place, spelled in [(-1, '"</s>"'), (2, r'"\n"'), (0, r"\xe6")]:
        answer.get_by_label("Tokens").locator("span").nth(place).hover()
        assert answer.get_by_role("status").inner_text().startswith(spelled)
    assert answer.get_by_role("status").bounding_box()["y"] < page.locator("#composer").bounding_box()["y"]


def test_a_refusal_gives_the_message_back_and_a_failure_keeps_what_came(page, backend):
    backend.refuse = lambda request: Failure(reason="CONTEXT_LENGTH_EXCEEDED")
    send(page, "Too long")
    assert alert(page) == "The script says no. Start a new chat, or send less."
    assert (page.get_by_label("Message").input_value(), page.locator("article").count()) == ("Too long", 0)

    backend.reset()
    backend.script = [HELLO[0], CRASH]
    assert re.fullmatch(r"Hel\s+First token.* · Failed", ask(page, "Hi").inner_text())
    assert alert(page) == "The script says no."


def test_it_works_under_a_path_prefix(visit, api):
    def strip_prefix(page):
        page.route("**/llm/**", lambda route: route.continue_(url=route.request.url.replace("/llm/", "/")))

    assert ask(visit(f"{api.url}/llm/", strip_prefix), "Hi").inner_text().startswith("Hello")


def test_it_fits_a_phone_and_follows_its_dark_mode(visit, api, backend):
    page = visit(api.url, viewport={"width": 360, "height": 700}, is_mobile=True, has_touch=True, color_scheme="dark")
    page.get_by_role("button", name="Settings").tap()
    page.get_by_label("Top k").fill("3")
    page.get_by_role("button", name="Settings").tap()
    backend.script = says(f"{'w' * 200}\n\n```\n{'w' * 200}\n```")
    ask(page, "w" * 200)
    assert backend.requests[0].top_k == 3
    assert page.evaluate("[document.documentElement.scrollWidth, scroller.scrollWidth]") == [360, 360]
    assert page.locator("#model").bounding_box()["width"] > 280  # enough to see past the publisher in a hub id
    background = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert max(map(int, re.findall(r"\d+", background))) < 64
