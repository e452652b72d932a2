from tests.gateway.scripted import MODEL


def test_tokenizing_a_text_or_a_chat(api, backend):
    tokens = api.post("/tokenize", prompt="Hi", add_special_tokens=False).json["tokens"]
    assert backend.requests[0].HasField("add_special_tokens")
    assert api.post("/detokenize", tokens=tokens).json == {"prompt": "Hi"}
    assert api.post("/tokenize", messages="Hi").json["count"] == 7
    assert api.post("/tokenize").refusal == (400, "invalid_value", "prompt")


def test_tokenizer_info_has_null_for_a_missing_token(api):
    info = api.get("/tokenizer_info").json
    assert (info["eos_token"], info["bos_token"], info["model_max_length"]) == ("</s>", None, 512)


def test_reranking_returns_the_documents_best_first(api, backend):
    results = api.post("/v1/rerank", query="q", documents=["a", {"text": "b"}], top_n=2).json["results"]
    assert results == [
        {"index": 1, "relevance_score": 2, "document": {"text": "b"}},
        {"index": 0, "relevance_score": -1, "document": {"text": "a"}},
    ]
    assert (backend.requests[0].documents, backend.requests[0].top_n) == (["a", "b"], 2)


def test_coheres_sdk_can_rerank(api, backend):
    import cohere

    with cohere.ClientV2(api_key="none", base_url=api.url) as client:
        reply = client.rerank(model=MODEL, query="q", documents=["a", "b"], top_n=2)
    assert [(result.index, result.relevance_score) for result in reply.results] == [(1, 2), (0, -1)]
    assert (list(backend.requests[-1].documents), backend.requests[-1].truncate) == (["a", "b"], True)


def test_tokenizer_info_is_of_the_model_that_is_named(api, backend):
    assert api.get(f"/tokenizer_info?model={MODEL}").status == 200
    assert api.get("/tokenizer_info?model=another").status == 404
