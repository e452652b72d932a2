"""Runs clients/scenarios.json in each language. clients/README.md says what a driver does."""

import json
import os
import re
import subprocess
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from importlib import import_module
from pathlib import Path
from queue import SimpleQueue

import grpc
import pytest
import trustme
from google.protobuf.json_format import MessageToDict, ParseDict
from grpc_health.v1.health import HealthServicer
from grpc_health.v1.health_pb2_grpc import add_HealthServicer_to_server

from tests.client.servers import HOSTS, NAME, Target
from tests.waiting import wait_until
from tokenport._pool import finish
from tokenport._pool.routing import Candidate, choose, conversation_key
from tokenport._whole import WholeAnswer
from tokenport.v1 import inference_pb2 as pb

ROOT = Path(__file__).parents[2]
SCENARIOS = json.loads((ROOT / "clients" / "scenarios.json").read_text(encoding="utf-8"))
METHODS = {method.name.lower(): method for method in pb.DESCRIPTOR.services_by_name["InferenceService"].methods}
METHODS["stream"] = METHODS["generate"]
# What every client shows of a result. Cached tokens are left out, since they differ between two calls.
SHOWN = {
    "accepted": ("requestId", "model", "seed"),
    "usage": ("promptTokens", "completionTokens", "reasoningTokens"),
    "models": ("name",),
}


class Driver:
    def __init__(self, process):
        self._process, self._lines = process, SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self):
        for line in self._process.stdout:
            self._lines.put(line)
        self._lines.put("")

    @contextmanager
    def doing(self, job):
        """Gives a list, which holds what the driver saw once the block has ended."""
        print(json.dumps(job), file=self._process.stdin, flush=True)
        seen = []
        try:
            yield seen
        finally:
            while (line := self._lines.get(timeout=60)) and "done" not in (event := json.loads(line)):
                seen.append(event)
            assert line, "The driver ended."


@pytest.fixture(scope="module")
def driver_for(servers, tmp_path_factory):
    """A language's driver is built and started once."""
    env, pipes = os.environ | servers.names(), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}

    @cache
    def driver_for(language):
        command = import_module(f"tests.client.drivers.{language}").build(tmp_path_factory.mktemp(language))
        process = running.enter_context(subprocess.Popen(command, cwd=ROOT, env=env, encoding="utf-8", **pipes))
        running.callback(process.kill)
        return Driver(process)

    with ExitStack() as running:
        yield driver_for


def cases():
    for language in ("python", "go", "typescript"):
        for scenario in SCENARIOS:
            is_quick = language == "python" and scenario["server"] != "proxy" and scenario.get("kill") != "freeze"
            marks = [] if is_quick else [pytest.mark.clients]
            for call in scenario["calls"]:
                name = "-".join([language, scenario["server"], call, scenario["name"].replace(" ", "_")])
                yield pytest.param(language, scenario, call, marks=marks, id=name)


@pytest.mark.parametrize(("language", "scenario", "call"), list(cases()))
def test_scenario(language, scenario, call, driver_for, servers, request):
    driver = driver_for(language)
    if scenario["server"] == "smollm":
        server = nullcontext(Target(request.getfixturevalue("served").grpc_address))
    else:
        server = getattr(servers, scenario["server"])()
    with server as target:
        before = [answered(replica) for replica in target.replicas]
        job = job_of(scenario, call, target, servers.files)
        seen = run(driver, job, target.replicas, scenario.get("kill"))
        ends = [event for event in seen if "delta" not in event]
        assert len(ends) == scenario.get("copies", 1), seen
        deltas = [event["delta"] for event in seen if "delta" in event]
        expect = scenario["expect"]

        if "error" in expect:
            error = ends[0].get("error", {})
            assert {key: error.get(key, "") for key in expect["error"]} == expect["error"], ends
            assert error["message"]
        elif "cancelled" in expect:
            assert (ends, len(deltas)) == ([{"cancelled": True}], scenario["cancelAfterDeltas"])
        else:
            assert all("result" in end for end in ends), ends
            first, *copies = (shown(result_of(call, end["result"], deltas)) for end in ends)
            assert all(copy == first for copy in copies)
            check_result(scenario, call, target, result_of(call, ends[0]["result"], deltas))
        if expect.get("workStops"):
            (replica,) = target.replicas
            wait_until(lambda: not replica.count("(?:waiting_requests|running_sequences)"))
            assert [answered(replica)] == before
        if expect.get("everyReplicaWorks"):
            # A client need not wait for a replica that is slow to connect, so it gets a few tries.
            assert any(spreads(driver, job, target.replicas) for _ in range(5))
        if expect.get("routesByPrefix"):
            for number in range(10):
                asked = varied(ParseDict(scenario["request"], pb.GenerateRequest()), number)
                home = choose([Candidate(replica.address) for replica in target.replicas], conversation_key(asked))
                assert served_by(driver, job | {"request": MessageToDict(asked)}, target.replicas) == [home.address]


@pytest.mark.parametrize(
    "language", ["python", *(pytest.param(name, marks=pytest.mark.clients) for name in ("go", "typescript"))]
)
def test_each_connection_checks_the_certificate_for_its_own_host(language, driver_for, tmp_path):
    authority, calls = trustme.CA(), Counter()
    authority.cert_pem.write_to_path(tmp_path / "ca")

    def listening(host, certified):
        def tokenize(request, context):
            calls[host, certified] += 1
            return pb.TokenizeResponse(token_ids=[1]).SerializeToString()

        issued, server = authority.issue_cert(certified), grpc.server(ThreadPoolExecutor(4))
        handlers = {"Tokenize": tokenize, "ListModels": lambda *_: b""}
        handlers = {name: grpc.unary_unary_rpc_method_handler(handler) for name, handler in handlers.items()}
        server.add_registered_method_handlers(METHODS["tokenize"].containing_service.full_name, handlers)
        add_HealthServicer_to_server(HealthServicer(), server)
        identity = (issued.private_key_pem.bytes(), issued.cert_chain_pems[0].bytes())
        secure, port = grpc.ssl_server_credentials([identity]), 0
        for address in HOSTS:  # so that no address of the name is dialled in vain
            port = server.add_secure_port(f"{address}:{port}", secure)
        server.start()
        running.callback(server.stop, None)
        return f"{host}:{port}"

    def results(*addresses):
        client = {"tls": {"ca": str(tmp_path / "ca")}}
        job = {"address": ",".join(addresses), "client": client, "call": "tokenize", "request": {"prompt": "a"}}
        return sum("result" in event for event in run(driver_for(language), job | {"copies": 8}, [], kill=None))

    with ExitStack() as running:
        honest = [listening(host, host) for host in ("127.0.0.1", NAME)]
        swapped = [listening("127.0.0.1", NAME), listening(NAME, "127.0.0.1")]
        assert results(*swapped) == 0
        assert results(swapped[0], honest[1]) == results(swapped[1], honest[0]) == 8
        assert calls == {(NAME, NAME): 8, ("127.0.0.1", "127.0.0.1"): 8}


def answered(replica):
    return replica.count('requests_total.*call="(?:Generate|Tokenize).*status="OK"')


def served_by(driver, job, replicas):
    before = [answered(replica) for replica in replicas]
    run(driver, job, replicas, kill=None)
    return [replica.address for replica, count in zip(replicas, before, strict=True) if answered(replica) > count]


def spreads(driver, job, replicas):
    return len(served_by(driver, job, replicas)) == len(replicas)


def varied(request, number):
    """Another conversation for each number. With an odd one, a prompt is longer than the part that is hashed."""
    repeats = 150 if number % 2 else 1
    if request.prompt:
        request.prompt = f"{number}{request.prompt * repeats}"
    elif request.HasField("token_ids"):
        request.token_ids.ids[:] = [number, *list(request.token_ids.ids) * repeats]
    else:
        request.chat.messages[0].content[0].text += str(number)
    return request


def job_of(scenario, call, target, files):
    client = dict(scenario.get("client", {}))
    if "tls" in client:
        client["tls"] = {role: files[name] for role, name in client["tls"].items()}
    given = {key: scenario[key] for key in ("request", "timeoutMs", "cancelAfterDeltas", "copies") if key in scenario}
    return {"address": target.address, "client": client, "call": call, **given}


def run(driver, job, replicas, kill):
    """A replica hangs before it is killed, so that the answer cannot end first, however slow this process is."""
    for replica in replicas if kill else ():
        replica.hang_in_mid_answer()
    with ExitStack() as afterwards, driver.doing(job) as seen:
        if kill:
            wait_until(lambda: any(replica.hangs() for replica in replicas))
            idle, busy = sorted(replicas, key=lambda replica: replica.hangs())
            idle.spare()
            if kill == "freeze":
                busy.freeze()
                afterwards.callback(busy.kill)
            for victim in {"all": (idle, busy), "busy": (busy,), "freeze": ()}[kill]:
                victim.kill()
    return seen


def result_of(call, result, deltas):
    response = ParseDict(result, getattr(pb, METHODS[call.lower()].output_type.name)())
    if call == "stream":
        whole = WholeAnswer()
        for delta in deltas:
            finish(whole.write(ParseDict({"delta": delta}, pb.GenerateStreamResponse())))
        response.choices.extend(whole.response().choices)
    return response


def check_result(scenario, call, target, got):
    method = METHODS[call.lower()]
    asked = ParseDict(scenario["request"], getattr(pb, method.input_type.name)())
    if method.name == "Generate":
        asked.request_id = asked.request_id or got.accepted.request_id
        asked.seed = asked.seed if asked.HasField("seed") else got.accepted.seed
        check_answer(got.choices[0], scenario["expect"])
    if scenario.get("kill"):
        (survivor,) = (replica for replica in target.replicas if replica.is_up)
        target = Target(survivor.address)
    expected = target.ask(method.name, asked)
    if call in ("embed", "rerank"):  # a client may return the vectors or the ranking alone
        for message in (got, expected):
            message.ClearField("model")
            message.ClearField("usage")
    assert shown(got) == shown(expected) != {}


def shown(message):
    def cut(value, keys):
        return [cut(each, keys) for each in value] if isinstance(value, list) else {key: value.get(key) for key in keys}

    return {name: cut(value, SHOWN[name]) if name in SHOWN else value for name, value in MessageToDict(message).items()}


def check_answer(choice, expect):
    assert re.search(expect.get("text", ""), choice.text)
    assert choice.finish_reason
    if "finishReason" in expect:
        assert pb.FinishReason.Name(choice.finish_reason) == expect["finishReason"]
    if "json" in expect:
        assert json.loads(choice.text) == expect["json"]
    if "toolCall" in expect:
        calls = [{"name": call.name, "arguments": json.loads(call.arguments)} for call in choice.tool_calls]
        assert calls == [expect["toolCall"]]
    if "reasons" in expect:
        assert choice.reasoning
