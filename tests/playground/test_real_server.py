"""The page of a real `tokenport serve`, whose gRPC port the system picked."""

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


def test_a_small_model_that_is_forced_to_call_does_so_once_and_then_answers(page):
    tools = page.get_by_label("Tools")
    tools.fill(tools.get_attribute("placeholder"))
    page.get_by_label("Tool choice").select_option("required")
    page.get_by_label("Max tokens").fill("100")  # room for three calls
    answer = ask(page, "What is the weather in Oslo?")
    assert (answer.locator(".call").count(), "Cut off" in answer.inner_text()) == (1, False)
    answer.get_by_label("Result of weather").fill("Snow")
    page.get_by_role("button", name="Send results").click()
    last = page.locator(".assistant[aria-busy=false]").nth(1)
    assert last.locator(".body").inner_text().strip()
    assert not last.locator(".call").count()
