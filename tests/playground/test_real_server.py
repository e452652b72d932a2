"""The page of a real `tokenport serve`, whose gRPC port the system picked."""

import json
import subprocess

import pytest

from tests.playground.acting import ask
from tests.programs import find_program

pytestmark = pytest.mark.slow


@pytest.fixture
def page(visit, served):
    page = visit(served.url)
    page.locator("#model option").wait_for(state="attached")
    for label, text in {"Temperature": "0", "Max tokens": "40"}.items():
        page.get_by_label(label).fill(text)
    return page


def test_copied_grpcurl_reaches_this_server(page, served):
    find_program("grpcurl")
    page.get_by_label("Message").fill("What is the capital of Italy?")
    page.get_by_role("button", name="Copy as").click()
    page.get_by_label("grpcurl", exact=True).check()
    assert page.get_by_label("gRPC address").input_value() == served.grpc_address
    assert b"Rome" in subprocess.check_output(["sh"], input=page.locator("#code").input_value().encode(), timeout=60)


def test_the_result_of_a_forced_call_leads_to_an_answer(page):
    city = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
    page.get_by_label("Tools").fill(json.dumps([{"name": "weather", "parameters": city}]))
    page.get_by_label("Tool choice").select_option("required")
    for box in ask(page, "What is the weather in Oslo?").get_by_label("Result of weather").all():
        box.fill("Snow.")
    page.get_by_role("button", name="Send results").click()
    answer = page.locator(".assistant[aria-busy=false]").nth(1)
    assert answer.locator(".markdown").inner_text().strip()
    assert answer.locator(".call").count() == 0
    assert ask(page, "And tomorrow?").locator(".call").count() > 0
