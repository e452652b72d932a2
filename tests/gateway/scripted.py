"""A model server that plays a script, and a gateway in front of it, both on real sockets."""

import http.client
import json
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import grpc
from google.protobuf import any_pb2
from google.rpc import error_details_pb2, status_pb2
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from grpc_status import rpc_status

from tokenport._pool import Pool, PoolOptions
from tokenport.v1 import inference_pb2 as pb
from tokenport.v1 import inference_pb2_grpc
from tokenport_gateway.playground import GrpcPort
from tokenport_gateway.server import create_server, listen

MODEL = "org/model"
STOP, LENGTH, TOOL_CALLS = pb.FINISH_REASON_STOP, pb.FINISH_REASON_LENGTH, pb.FINISH_REASON_TOOL_CALLS
USAGE = pb.Usage(prompt_tokens=7, completion_tokens=3, cached_tokens=4, reasoning_tokens=1)
HELLO = [pb.Choice(text="Hel", token_ids=[1]), pb.Choice(text="lo", token_ids=[2], finish_reason=STOP)]
THINKS_AND_CALLS = [
    pb.Choice(reasoning="Hm"),
    pb.Choice(reasoning="m.", text="I will "),
    pb.Choice(text="look."),
    pb.Choice(tool_calls=[{"index": 0, "id": "c1", "name": "weather"}]),
    pb.Choice(tool_calls=[{"index": 0, "arguments": '{"city": '}]),
    pb.Choice(tool_calls=[{"arguments": '"Oslo"}'}, {"index": 1, "id": "c2", "name": "weather", "arguments": "{"}]),
    pb.Choice(tool_calls=[{"index": 1, "arguments": '"city": "Lima"}'}], finish_reason=TOOL_CALLS),
]
CITY = {"type": "object", "properties": {"city": {"type": "string", "default": None}}, "required": ["city"]}
HANG = "wait until the call is cancelled"
VANISH = "end the call without usage"


@dataclass
class Failure:
    code: grpc.StatusCode = grpc.StatusCode.INVALID_ARGUMENT
    reason: str = "INVALID_VALUE"
    field: str = ""

    def abort(self, context):
        details = [any_pb2.Any(), any_pb2.Any()]
        details[0].Pack(error_details_pb2.ErrorInfo(reason=self.reason))
        details[1].Pack(error_details_pb2.BadRequest(field_violations=[{"field": self.field}] if self.field else []))
        status = status_pb2.Status(code=self.code.value[0], message="The script says no.", details=details)
        context.abort_with_status(rpc_status.to_status(status))


CRASH = Failure(grpc.StatusCode.INTERNAL, "INTERNAL")


class Backend(inference_pb2_grpc.InferenceServiceServicer):
    """`script` holds an echo, pieces, a Failure, HANG or VANISH. `refuse` maps a request to a Failure or None."""

    def __init__(self):
        self.health = health.HealthServicer()
        self.reset()

    def reset(self):
        self.script, self.refuse, self.requests = HELLO, lambda request: None, []
        self.hanging, self.cancelled = queue.Queue(), queue.Queue()
        self.kinds = {MODEL: pb.MODEL_KIND_GENERATION}

    def set_ready(self, ready):
        statuses = health_pb2.HealthCheckResponse
        self.health.set("", statuses.SERVING if ready else statuses.NOT_SERVING)

    def _admit(self, request, context):
        self.requests.append(request)
        if failure := self.refuse(request):
            failure.abort(context)

    def GenerateStream(self, request, context):
        self._admit(request, context)
        yield pb.GenerateStreamResponse(accepted={"model": MODEL, "seed": 5, "prompt_token_ids": range(7)})
        for step in self.script:
            if step is VANISH:
                return
            if step is HANG:
                self._hang(request, context)
            elif isinstance(step, Failure):
                step.abort(context)
            else:
                yield pb.GenerateStreamResponse(**{"echo" if isinstance(step, pb.Echo) else "delta": step})
        yield pb.GenerateStreamResponse(usage=USAGE)

    def _hang(self, request, context):
        ended, cancelled = threading.Event(), self.cancelled
        self.hanging.put(request)
        if not context.add_callback(ended.set) or ended.wait(10):
            cancelled.put(request)

    def Tokenize(self, request, context):
        self._admit(request, context)
        return pb.TokenizeResponse(token_ids=list(request.prompt.encode()) or range(7))

    def Detokenize(self, request, context):
        self._admit(request, context)
        return pb.DetokenizeResponse(text=bytes(list(request.token_ids)).decode())

    def Embed(self, request, context):
        self._admit(request, context)
        vectors = [{"values": [len(text), -0.5]} for text in request.inputs]
        return pb.EmbedResponse(model=MODEL, embeddings=vectors, usage=USAGE)

    def Rerank(self, request, context):
        self._admit(request, context)
        return pb.RerankResponse(model=MODEL, results=[{"index": 1, "score": 2}, {"score": -1}], usage=USAGE)

    def ListModels(self, request, context):
        tokenizer = pb.TokenizerInfo(vocab_size=256, eos_token="</s>")
        alike = {"context_length": 512, "device": "cpu", "tokenizer": tokenizer}
        return pb.ListModelsResponse(models=[{"name": name, "kind": kind} | alike for name, kind in self.kinds.items()])


@contextmanager
def running_backend(address="127.0.0.1:0"):
    backend, server = Backend(), grpc.server(ThreadPoolExecutor(16), options=[("grpc.http2.max_ping_strikes", 0)])
    inference_pb2_grpc.add_InferenceServiceServicer_to_server(backend, server)
    health_pb2_grpc.add_HealthServicer_to_server(backend.health, server)
    reflection.enable_server_reflection(["tokenport.v1.InferenceService"], server)
    backend.address = f"127.0.0.1:{server.add_insecure_port(address)}"
    server.start()
    try:
        yield backend
    finally:
        server.stop(None).wait()


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self):
        return _strict_json(self.text)

    @property
    def chunks(self):
        lines = self.text.split("\n")
        return [_strict_json(line[6:]) for line in lines if line.startswith("data: ") and line != "data: [DONE]"]

    @property
    def refusal(self):
        return self.status, self.json["error"]["code"], self.json["error"]["param"]


def _strict_json(text):
    def refuse(name):
        raise AssertionError(f"{name} is not JSON")

    return json.loads(text, parse_constant=refuse)


@dataclass
class Http:
    """A client that forgives nothing."""

    url: str

    def open(self, method, path, body=None, headers=None):
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=10)
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers or {})
        return connection

    def send(self, method, path, body=None, headers=None):
        connection = self.open(method, path, body, headers)
        try:
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read().decode())
        finally:
            connection.close()

    def get(self, path):
        return self.send("GET", path)

    def post(self, path, **fields):
        return self.send("POST", path, fields)

    def chat(self, **fields):
        return self.post("/v1/chat/completions", **{"messages": "Hi", **fields})

    def complete(self, **fields):
        return self.post("/v1/completions", **{"prompt": "Hi", **fields})


@contextmanager
def running_gateway(*backends, options=None, **settings):
    listener = listen("127.0.0.1", 0)
    settings.setdefault("grpc_port", GrpcPort(int(backends[0].rpartition(":")[2])))
    server = create_server(
        Pool(backends, options or PoolOptions()), ["https://Allowed.example/"], ping_seconds=0.1, **settings
    )
    thread = threading.Thread(target=server.run, args=([listener],))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    thread.start()
    try:
        yield Http(url)
    finally:
        server.should_exit = True
        thread.join()
