"""An answer that breaks its schema is an error in every dialect."""

import pytest

from tests.gateway.scripted import Http

TWINS = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
FORMS = {
    "/v1/completions": {"prompt": "Hi", "json_schema": TWINS},
    "/v1/chat/completions": {
        "messages": "Hi",
        "response_format": {"type": "json_schema", "json_schema": {"schema": TWINS}},
    },
    "/v1/responses": {"input": "Hi", "text": {"format": {"type": "json_schema", "schema": TWINS}}},
    "/v1/messages": {"messages": [{"role": "user", "content": "Hi"}], "output_config": {"format": {"schema": TWINS}}},
}


@pytest.mark.parametrize("path", FORMS)
def test_the_error_names_the_keyword(served, path):
    whole, streamed = (Http(served.url).post(path, **FORMS[path], stream=stream) for stream in (False, True))
    assert whole.status == 400
    (failure,) = (chunk for chunk in streamed.chunks if "error" in chunk)
    assert "`uniqueItems`" in whole.json["error"]["message"] == failure["error"]["message"]
    assert not any(word in streamed.text for word in ('"stop"', "end_turn", "response.completed"))
