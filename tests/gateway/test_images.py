"""Each dialect's spelling of an image, as the model server gets it."""

import base64
from urllib.parse import quote

import pytest

FILE = bytes(range(256)) + b"\xfb\xff"
PLAIN = base64.b64encode(FILE).decode()
URL = "data:image/png;base64," + PLAIN
SOURCE = {"type": "base64", "media_type": "image/jpeg", "data": PLAIN}


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def only_image(backend):
    (image,) = (
        part.image for turn in backend.requests[0].chat.messages for part in turn.content if part.HasField("image")
    )
    return image


@pytest.mark.parametrize(
    ("route", "body", "name", "skippable"),
    [
        ("chat/completions", user({"type": "image_url", "image_url": {"url": URL}}), "messages[0].content[0]", False),
        ("chat/completions", user({"type": "image_url", "image_url": URL}), "messages[0].content[0]", False),
        ("chat/completions", [{"role": "user", "content": "", "images": [PLAIN]}], "messages[0].images[0]", False),
        ("responses", user({"type": "input_image", "image_url": URL}), "input[0].content[0]", False),
        (
            "responses",
            [{"type": "function_call_output", "call_id": "c", "output": [{"type": "input_image", "image_url": URL}]}],
            "input[0].output[0]",
            True,
        ),
        ("messages", user({"type": "image", "source": SOURCE}), "messages[0].content[0]", False),
        (
            "messages",
            user({"type": "tool_result", "tool_use_id": "c", "content": [{"type": "image", "source": SOURCE}]}),
            "messages[0].content[0].content[0]",
            False,
        ),
    ],
)
def test_an_image_arrives_as_bytes_named_for_its_place_in_the_body(api, backend, route, body, name, skippable):
    assert api.post(f"/v1/{route}", **{"input" if route == "responses" else "messages": body}).status == 200
    image = only_image(backend)
    assert (image.data, image.name, image.skippable) == (FILE, name, skippable)


@pytest.mark.parametrize(
    "url",
    [
        "data:;base64," + base64.encodebytes(FILE).decode().replace("\n", "\r\n"),
        "DATA:text/plain;charset=utf-8;BASE64," + base64.urlsafe_b64encode(FILE).decode().rstrip("="),
        " data:image/png;base64, " + quote(PLAIN, safe=""),
        "data:image/png," + quote(FILE),
    ],
)
def test_a_data_url_is_read_however_it_was_written(api, backend, url):
    api.post("/v1/chat/completions", messages=user({"type": "image_url", "image_url": {"url": url}}))
    assert only_image(backend).data == FILE


@pytest.mark.parametrize("url", ["data:image/png;base64,né", "data:image/png;base64,AAAAA", "data:;base64,", None])
def test_what_holds_no_file_is_refused_by_its_place(api, backend, url):
    reply = api.post("/v1/chat/completions", messages=user({"type": "image_url", "image_url": {"url": url}}))
    assert reply.refusal == (400, "invalid_value", "messages[0].content[0]")
    assert reply.json["error"]["message"].startswith("Could not process image")
    assert not backend.requests
