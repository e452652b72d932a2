"""A real embedder and a real reranker behind `tokenport serve`, with sentence-transformers as the oracle."""

import json
import shlex
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import numpy as np
import openai
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.processes import serve
from tokenport.v1 import inference_pb2 as pb
from tokenport.v1.inference_pb2_grpc import InferenceServiceStub
from tokenport_server.files.locating import locate

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "When does the harbour open?"
TEXTS = [
    "Bread rises because yeast makes gas.",
    "The harbour opens at six, an hour before the first ferry.",
    "",
    "  CAFÉ crème, 東京 🙂 [SEP] and\na new line ",
    "The harbour master keeps a cat. " * 20,
    "The library opens at nine.",
]
LONG = "ship " * 600


class Doors:
    """Both ways into one server."""

    def __init__(self, server, cleanup):
        self.banner = server.command.output
        self.stub = InferenceServiceStub(cleanup.enter_context(grpc.insecure_channel(server.grpc_address)))
        self.sdk = cleanup.enter_context(openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0))

    def post(self, path, body):
        return self.sdk.post(path, body=body, cast_to=object)


@pytest.fixture(scope="module")
def servers():
    with ExitStack() as cleanup, ThreadPoolExecutor() as threads:
        started = list(threads.map(cleanup.enter_context, [serve(EMBEDDER), serve(RERANKER)]))
        yield {server.model: Doors(server, cleanup) for server in started}


@pytest.fixture(scope="module")
def oracle():
    model = SentenceTransformer(str(locate(EMBEDDER)), device="cpu")
    model.tokenizer.split_special_tokens = True  # those typed in a text stay text
    return model


def assert_alike(vectors, expected):
    """Both have length 1, so their products are cosines."""
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-5)
    assert (np.array(vectors) * expected).sum(1).min() > 0.999


@pytest.mark.parametrize("encoding", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_the_openai_sdk_gets_the_vectors_of_sentence_transformers(servers, oracle, encoding):
    reply = servers[EMBEDDER].sdk.embeddings.create(model=EMBEDDER, input=TEXTS, **encoding)
    assert_alike([item.embedding for item in reply.data], oracle.encode(TEXTS))
    assert reply.usage.prompt_tokens == sum(map(len, oracle.tokenizer(TEXTS)["input_ids"]))


def test_grpc_cuts_texts_and_vectors_when_asked(servers, oracle):
    texts = [*TEXTS, LONG + QUERY]
    reply = servers[EMBEDDER].stub.Embed(pb.EmbedRequest(inputs=texts, dimensions=64, truncate=True))
    expected = oracle.encode(texts, truncate_dim=64, normalize_embeddings=True)
    assert_alike([embedding.values for embedding in reply.embeddings], expected)
    assert reply.usage.prompt_tokens == sum(map(len, oracle.tokenizer(TEXTS)["input_ids"])) + 256


def test_an_embedders_control_tokens_count_when_asked(servers):
    def count(**fields):
        return servers[EMBEDDER].post("/embeddings", {"input": "a [SEP] b", **fields})["usage"]["prompt_tokens"]

    assert (count(), count(parse_special=True)) == (7, 5)


def test_callers_at_once_get_their_own_vectors(servers, oracle):
    texts = [f"{TEXTS[number % 2]} {'Again. ' * number}" for number in range(16)]
    calls = [servers[EMBEDDER].stub.Embed.future(pb.EmbedRequest(inputs=[text])) for text in texts]
    assert_alike([call.result().embeddings[0].values for call in calls], oracle.encode(texts))


def test_documents_rank_as_with_a_cross_encoder(servers):
    documents = [*filter(None, TEXTS), LONG]
    reference = CrossEncoder(str(locate(RERANKER)), device="cpu")
    reference.tokenizer.split_special_tokens = True
    expected = reference.rank(QUERY, documents)
    reply = servers[RERANKER].stub.Rerank(pb.RerankRequest(query=QUERY, documents=documents, truncate=True))
    assert [result.index for result in reply.results] == [entry["corpus_id"] for entry in expected]
    assert [result.score for result in reply.results] == pytest.approx([e["score"] for e in expected], abs=1e-3)
    pairs = reference.tokenizer([QUERY] * len(documents), documents, truncation=True)
    assert reply.usage.prompt_tokens == sum(map(len, pairs["input_ids"]))
    best = servers[RERANKER].post("/rerank", {"query": QUERY, "documents": TEXTS, "top_n": 1})["results"]
    assert [(result["index"], result["document"]["text"]) for result in best] == [(1, TEXTS[1])]


TOO_LONG, INVALID, ASK = "context_length_exceeded", "invalid_value", {"query": QUERY, "documents": ["a"]}


@pytest.mark.parametrize(
    ("model", "path", "body", "code", "param", "words"),
    [
        (EMBEDDER, "/embeddings", {"input": ["a", LONG]}, TOO_LONG, "input[1]", "602 tokens; this model takes 256"),
        (EMBEDDER, "/embeddings", {"input": "a" * 2_000_001}, TOO_LONG, "input[0]", "2,000,001 characters"),
        (EMBEDDER, "/embeddings", {"input": []}, INVALID, "input", "has no texts"),
        (EMBEDDER, "/embeddings", {"input": "a", "dimensions": 0}, INVALID, "dimensions", "1 to 384"),
        (EMBEDDER, "/embeddings", {"input": "a", "dimensions": 385}, INVALID, "dimensions", "1 to 384"),
        (RERANKER, "/rerank", ASK | {"documents": ["a", LONG]}, TOO_LONG, "documents[1]", "609 tokens; this model"),
        (RERANKER, "/rerank", ASK | {"query": LONG}, TOO_LONG, "query", "takes 512"),
        (RERANKER, "/rerank", ASK | {"query": ""}, INVALID, "query", "empty"),
        (RERANKER, "/rerank", ASK | {"documents": []}, INVALID, "documents", "has no texts"),
        (RERANKER, "/rerank", ASK | {"top_n": 0}, INVALID, "top_n", "1 or more"),
        (RERANKER, "/embeddings", {"input": "a"}, None, "model", "reranks documents"),
        (EMBEDDER, "/rerank", ASK, None, "model", "makes embeddings"),
        (EMBEDDER, "/chat/completions", {"messages": "Hi", "stream": True}, None, "model", "makes embeddings"),
    ],
)
def test_bad_input_is_named(servers, model, path, body, code, param, words):
    with pytest.raises(openai.BadRequestError, match=words) as raised:
        servers[model].post(path, body)
    assert raised.value.param == param
    assert code in (raised.value.code, None)


def test_a_chat_model_makes_no_embeddings(served):
    with ExitStack() as cleanup, pytest.raises(openai.BadRequestError, match="generates text"):
        Doors(served, cleanup).sdk.embeddings.create(model=served.model, input="a")


def test_tokens_are_those_that_the_model_reads(servers, oracle):
    for special in (True, False):
        reply = servers[EMBEDDER].stub.Tokenize(pb.TokenizeRequest(prompt=TEXTS[3], add_special_tokens=special))
        assert reply.token_ids == oracle.tokenizer.encode(TEXTS[3], add_special_tokens=special)


@pytest.mark.parametrize(
    ("model", "kind", "context", "answer"),
    [(EMBEDDER, pb.MODEL_KIND_EMBEDDING, 256, "data"), (RERANKER, pb.MODEL_KIND_RERANKING, 512, "results")],
)
def test_the_listing_and_the_banner_suit_the_kind(servers, model, kind, context, answer):
    doors = servers[model]
    (listed,) = doors.stub.ListModels(pb.ListModelsRequest()).models
    assert (listed.kind, listed.context_length, listed.tokenizer.chat_template) == (kind, context, "")
    assert "KV cache" not in doors.banner
    _, url, *_, body = shlex.split(next(line for line in doors.banner.splitlines() if "curl " in line))
    assert doors.post(url, json.loads(body))[answer]
