"""Calls that an agent sends back as it got them."""

import pytest

from tokenport.v1 import inference_pb2 as pb
from tokenport_server.rpc.formats import read_calls


def read(arguments):
    message = pb.Message(role=pb.ROLE_ASSISTANT, tool_calls=[pb.ToolCall(id="c", name="f", arguments=arguments)])
    return read_calls(message, "")[0].arguments


@pytest.mark.parametrize(("text", "value"), [("", {}), (" ", {}), ("null", {}), ('{"a": 1}', {"a": 1})])
def test_arguments_are_an_object(text, value):
    assert read(text) == value


@pytest.mark.parametrize("text", ['{"city": "Os', "[1]", '"Oslo"', "{}{}", '{"a": NaN}', "[" * 5000], ids=range(6))
def test_cut_or_malformed_arguments_are_kept_as_text(text):
    assert read(text) == {"invalid_arguments": text}
