"""Fields that vLLM's, llama.cpp's and Ollama's users send: each works, or is refused by name, on every route."""

import json

import pytest

ROUTES = {
    "/v1/chat/completions": {"messages": "Hi"},
    "/v1/completions": {"prompt": "Hi"},
    "/completion": {"prompt": "Hi"},
    "/chat": {"input": "Hi"},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": [{"role": "user", "content": "Hi"}]},
}
CHATS = ["/v1/chat/completions", "/v1/responses", "/v1/messages"]
NO_LIMIT = 2**31 - 1

WORKING = [
    ({"add_special_tokens": False, "skip_special_tokens": False}, {"add_special_tokens": 0, "skip_special_tokens": 0}),
    ({}, {"add_special_tokens": None, "skip_special_tokens": None, "max_tokens": None, "penalty_window": None}),
    ({"n_predict": 5}, {"max_tokens": 5}),
    ({"num_predict": 5, "max_tokens": 9}, {"max_tokens": 5}),
    ({"n_predict": -1, "max_tokens": 9}, {"max_tokens": 9}),
    ({"num_predict": -2}, {"max_tokens": NO_LIMIT}),
    ({"repeat_penalty": 1.5, "repeat_last_n": 64}, {"repetition_penalty": 1.5, "penalty_window": 64}),
    ({"repeat_penalty": 1, "repetition_penalty": 1.5}, {"repetition_penalty": 1.5}),
    ({"seed": -1}, {"seed": None}),
    ({"logit_bias": [[5, 1.5], [6, False]]}, {"logit_bias": {5: 1.5, 6: -100}}),
    ({"reasoning_budget_tokens": 7}, {"thinking_budget": 7}),
    ({"thinking_budget_tokens": -1}, {"thinking_budget": None}),
    ({"cache_salt": "x"}, {"cache_salt": "x"}),
    ({"stop": "x"}, {"stop": ["x"]}),
    ({"options": {"num_predict": 5, "top_k": 3, "num_ctx": 4096}, "top_k": 4}, {"max_tokens": 5, "top_k": 4}),
]
# Each with a value that changes the answer, and one that does not.
REFUSED = {
    "adaptive_target": (0, -1),
    "dry_multiplier": (0.8, 0),
    "dynatemp_range": (0.5, 0.0),
    "grammar_lazy": (True, False),
    "include_reasoning": (False, True),
    "logits_processors": (["mine"], []),
    "lora": ([{"id": 0, "scale": 1}], []),
    "min_keep": (5, 0),
    "n_indent": (4, 0),
    "n_probs": (5, 0),
    "reasoning_format": ("none", "auto"),
    "return_tokens_as_token_ids": (True, False),
    "samplers": (["temperature"], "edskypmxt"),
    "t_max_predict_ms": (100, -1),
    "template": ("{{ .Prompt }}", ""),
    "top_n_sigma": (1.5, -1),
    "xtc_probability": (0.5, 0),
}


def value_of(request, name):
    absent = request.DESCRIPTOR.fields_by_name[name].has_presence and not request.HasField(name)
    return None if absent else getattr(request, name)


@pytest.mark.parametrize("route", ROUTES)
def test_other_servers_spellings_reach_the_model_server(api, backend, route):
    for sent, expected in WORKING:
        assert api.post(route, **ROUTES[route], **sent).status == 200, sent
        assert {name: value_of(backend.requests[-1], name) for name in expected} == expected, sent


@pytest.mark.parametrize("route", ROUTES)
def test_what_cannot_be_honoured_is_named_unless_it_is_neutral(api, route):
    for name, (value, _) in {**REFUSED, "n_predict": (0, None)}.items():
        for sent in {name: value}, {"options": {name: value}}:
            reply = api.post(route, **ROUTES[route], **sent)
            assert (reply.status, name in reply.json["error"]["message"]) == (400, True), sent
    assert api.post(route, **ROUTES[route], **{name: neutral for name, (_, neutral) in REFUSED.items()}).status == 200


@pytest.mark.parametrize("special", [None, False, True])
def test_tokens_are_counted_as_the_answers_prompt_would_have_them(api, backend, special):
    assert api.post("/v1/messages/count_tokens", **ROUTES["/v1/messages"], add_special_tokens=special).status == 200
    assert value_of(backend.requests[-1], "add_special_tokens") is special


@pytest.mark.parametrize("route", CHATS)
def test_ollamas_think_and_format_work(api, backend, route):
    api.post(route, **ROUTES[route], think=False, format="json", chat_template_kwargs={"a": 1})
    api.post(route, **ROUTES[route], think="low", format={"type": "array"})
    asked = [
        (json.loads(r.chat.chat_template_kwargs), json.loads(r.output_format.json_schema)) for r in backend.requests
    ]
    assert asked == [
        ({"enable_thinking": False, "a": 1}, {"type": "object"}),
        ({"reasoning_effort": "low"}, {"type": "array"}),
    ]


@pytest.mark.parametrize(
    ("route", "body", "name", "value"),
    [
        *((route, ROUTES[route], "n", 2) for route in ("/chat", "/v1/responses", "/v1/messages")),
        ("/v1/responses", {"input": "Hi"}, "response_format", {"type": "json_object"}),
        ("/v1/completions", {"prompt": "Hi"}, "system", "Be brief."),
        ("/v1/embeddings", {"input": "Hi"}, "add_special_tokens", False),
        ("/v1/embeddings", {"input": "Hi"}, "embd_normalize", -1),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}, "use_activation", False),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}, "max_tokens_per_doc", 5),
        ("/tokenize", {"prompt": "Hi"}, "parse_special", False),
        ("/tokenize", {"messages": "Hi"}, "add_generation_prompt", False),
        ("/detokenize", {"tokens": [1]}, "skip_special_tokens", True),
    ],
)
def test_a_field_that_a_route_lacks_is_named(api, backend, route, body, name, value):
    reply = api.post(route, **body, **{name: value})
    assert (reply.status, name in reply.json["error"]["message"], backend.requests) == (400, True, [])
