from contextlib import contextmanager

from prometheus_client.parser import text_string_to_metric_families

from tests.gateway.scripted import Http
from tests.guard.stack import bearer
from tests.processes import Command
from tests.waiting import wait_until
from tokenport_server.engine.messages import PromptRead, TokenMade

CHAT = "/v1/chat/completions"


def chat(http, key, **fields):
    return http.send("POST", CHAT, {"messages": "Hi", **fields}, bearer(key))


@contextmanager
def gateway(backend, *flags):
    """A real process, from when it is ready."""
    with Command("gateway", "--port=0", f"--backend={backend}", "--grace-period=5", *flags) as command:
        command.http = Http(command.expect(r"listening on ([\w:/.]+:\d+)\D")[1])
        if command.http.url.startswith("http:"):
            wait_until(lambda: command.http.get("/live").status == 200)
        yield command


class Held:
    """An answer that has made one token, and goes on when it is told to. `begin` opens it."""

    def __init__(self, stack, begin):
        while not stack.backend.streams.empty():
            stack.next_stream()
        stack.backend.holds = True
        self.caller = begin()
        self._stack, self._stream = stack, stack.next_stream()
        stack.backend.holds = False
        self.make(PromptRead(0), TokenMade(0, 100))

    def make(self, *events):
        self._stack.loop.call_soon_threadsafe(self._stream.script.put_nowait, list(events))

    def finish(self):
        self.make(TokenMade(0, 100, finish="length"))


def held_chat(stack, http, key):
    return Held(stack, lambda: http.open("POST", CHAT, {"messages": "Hi", "stream": True}, bearer(key)).getresponse())


def ends_well(held):
    held.finish()
    return held.caller.read().decode().endswith("data: [DONE]\n\n")


def total(page, ending, **labels):
    """Over the series of both tiers whose names end so."""
    samples = (sample for family in text_string_to_metric_families(page) for sample in family.samples)
    return sum(each.value for each in samples if each.name.endswith(ending) and labels.items() <= each.labels.items())
