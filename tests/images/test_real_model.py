"""SmolVLM answers about pictures through the real SDKs, on the fused runner."""

import base64

import anthropic
import openai
import pytest
from PIL import Image, ImageDraw, ImageFont

import tokenport
from tests.images.pictures import data_url, saved
from tests.processes import Command, serve

pytestmark = pytest.mark.slow

QUESTION = "What word is written in this image?"


def sign(word):
    """So wide that it has few tiles."""
    image = Image.new("RGB", (800, 200), "white")
    ImageDraw.Draw(image).text((400, 100), word, "black", ImageFont.load_default(110), anchor="mm")
    return saved(image)


@pytest.fixture(scope="module")
def server():
    with serve("HuggingFaceTB/SmolVLM-256M-Instruct") as server:
        server.command.expect(r"Runner +fused", timeout=0)
        yield server


def test_openai_sdk(server):
    client, url = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none"), data_url(sign("HARBOUR"))
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
    settings = {"model": server.model, "temperature": 0}
    reply = client.chat.completions.create(messages=[{"role": "user", "content": content}], max_tokens=20, **settings)
    assert "harbour" in reply.choices[0].message.content.lower()
    content = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "What does the sign say?"}]
    again = client.responses.create(input=[{"role": "user", "content": content}], max_output_tokens=20, **settings)
    assert "harbour" in again.output_text.lower()
    assert again.usage.input_tokens > again.usage.input_tokens_details.cached_tokens >= 5 * 64


def test_anthropic_sdk_with_a_tools_screenshot(server):
    source = {"type": "base64", "media_type": "image/jpeg", "data": base64.b64encode(sign("WINTER")).decode()}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [{"type": "image", "source": source}]}
    messages = [
        {"role": "user", "content": "Take a screenshot."},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "screenshot", "input": {}}]},
        {"role": "user", "content": [result, {"type": "text", "text": QUESTION}]},
    ]
    client = anthropic.Anthropic(base_url=server.url, api_key="none")
    reply = client.messages.create(model=server.model, messages=messages, max_tokens=20, extra_body={"temperature": 0})
    assert "winter" in reply.content[0].text.lower()


def test_grpc_and_the_terminal(server, tmp_path):
    (file := tmp_path / "sign.png").write_bytes(sign("GARDEN"))
    with tokenport.Client(server.grpc_address) as client:
        message = {"role": "user", "content": [tokenport.Image.from_file(file), QUESTION]}
        assert "garden" in client.chat([message], max_tokens=20, temperature=0).text.lower()
    with Command("chat", "--server", server.grpc_address, "--image", file, "--temperature", 0) as chat:
        chat.process.stdin.write(QUESTION)
        chat.process.stdin.close()
        assert (chat.wait(), "garden" in chat.output.lower()) == (0, True)
