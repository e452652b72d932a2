"""Real clients ask a real model, run the tool that it calls, and get an answer that has read the result."""

import asyncio
import json
from typing import Literal

import anthropic
import openai
from pydantic import BaseModel

from tests.rpc.calls import user
from tokenport.v1 import inference_pb2 as pb

QUESTION = "What is the weather in Oslo?"
RESULT = "It is snowing in Oslo."


class Weather(BaseModel):
    """Look up the weather in a city."""

    city: Literal["Oslo", "Lima"]


class Report(BaseModel):
    sky: Literal["snowing", "sunny"]


def weather(city: Literal["Oslo", "Lima"]) -> str:
    """Look up the weather in a city."""
    return f"It is snowing in {city}."


def test_the_format_in_use_is_listed(stub):
    assert [model.tool_format for model in stub.ListModels(pb.ListModelsRequest()).models] == ["general"]


def test_grpc(stub):
    tool = pb.Tool(name="weather", parameters=json.dumps(Weather.model_json_schema()))
    chat = pb.Chat(messages=[user(QUESTION)], tools=[tool], tool_choice=pb.TOOL_CHOICE_NAMED, tool_name="weather")
    request = pb.GenerateRequest(chat=chat, temperature=0, max_tokens=60, n=2, request_id="r", stop=["city", "\n"])
    first, second = stub.Generate(request).choices
    (call,) = first.tool_calls
    assert (first.text, first.finish_reason) == ("", pb.FINISH_REASON_TOOL_CALLS)
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Oslo"})
    assert call.id != second.tool_calls[0].id

    parts = [
        part for event in stub.GenerateStream(request) if event.delta.index == 0 for part in event.delta.tool_calls
    ]
    assert [(part.id, part.name) for part in parts] == [(call.id, "weather")] + [("", "")] * (len(parts) - 1)
    assert "".join(part.arguments for part in parts) == call.arguments

    request.max_tokens = len(first.token_ids) - 8
    cut = stub.Generate(request).choices[0]
    assert (cut.text, cut.finish_reason) == ("", pb.FINISH_REASON_LENGTH)

    made = pb.ToolCall(id=call.id, name=call.name, arguments=call.arguments)
    turns = [user(QUESTION), user(role=pb.ROLE_ASSISTANT, tool_calls=[made]), user(RESULT, role=pb.ROLE_TOOL)]
    chat = pb.Chat(messages=turns, tools=[tool], tool_choice=pb.TOOL_CHOICE_NONE)
    assert "snow" in stub.Generate(pb.GenerateRequest(chat=chat, temperature=0, max_tokens=24)).choices[0].text


def test_openai_chat_stream_and_parse(client, served):
    ask = {"model": served.model, "temperature": 0, "max_tokens": 60, "tools": [openai.pydantic_function_tool(Weather)]}
    messages = [{"role": "user", "content": QUESTION}]
    with client.chat.completions.stream(
        **ask, messages=messages, tool_choice="required", parallel_tool_calls=False
    ) as s:
        (choice,) = s.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.parsed_arguments) == ("tool_calls", Weather(city="Oslo"))
    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    answer = client.chat.completions.parse(**ask, messages=messages, response_format=Report, tool_choice="none")
    assert answer.choices[0].message.parsed == Report(sky="snowing")


def test_openai_responses(client, served):
    tool = {"type": "function", "name": "weather", "parameters": Weather.model_json_schema()}
    ask = {"model": served.model, "temperature": 0, "max_output_tokens": 60, "tools": [tool]}
    items = [{"role": "user", "content": QUESTION}]
    with client.responses.stream(**ask, input=items, tool_choice={"type": "function", "name": "weather"}) as stream:
        (call,) = stream.get_final_response().output
    assert (call.type, json.loads(call.arguments)) == ("function_call", {"city": "Oslo"})
    items += [call, {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}]
    answer = client.responses.parse(**ask, input=items, text_format=Report, tool_choice="none")
    assert answer.output_parsed == Report(sky="snowing")


def test_anthropic(served):
    tool = {"name": "weather", "input_schema": Weather.model_json_schema()}
    ask = {"model": served.model, "max_tokens": 60, "tools": [tool], "extra_body": {"temperature": 0}}
    messages = [{"role": "user", "content": QUESTION}]
    with anthropic.Anthropic(base_url=served.url, api_key="unused", max_retries=0) as client:
        with client.messages.stream(
            **ask, messages=messages, tool_choice={"type": "tool", "name": "weather"}
        ) as stream:
            first = stream.get_final_message()
        (call,) = first.content
        assert (first.stop_reason, call.input) == ("tool_use", {"city": "Oslo"})
        result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
        messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
        assert "snow" in client.messages.create(**ask, messages=messages, tool_choice={"type": "none"}).content[0].text


def test_langchain(served):
    from langchain_core.tools import tool  # slow to import, so not while tests are collected
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(base_url=f"{served.url}/v1", api_key="unused", model=served.model, temperature=0, max_tokens=60)
    first = model.bind_tools([weather], tool_choice="any", parallel_tool_calls=False).invoke(QUESTION)
    (call,) = first.tool_calls
    assert call["args"] == {"city": "Oslo"}
    answer = model.with_structured_output(Report).invoke([QUESTION, first, tool(weather).invoke(call)])
    assert answer == Report(sky="snowing")


def test_openai_agents(served):
    import agents  # slow to import, so not while tests are collected

    asked = []

    @agents.function_tool(name_override="weather", is_enabled=lambda *_: not asked)  # or this model calls it for ever
    def once(city: Literal["Oslo", "Lima"]) -> str:
        asked.append(city)
        return weather(city)

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{served.url}/v1", api_key="unused", max_retries=0) as client:
            settings = agents.ModelSettings(temperature=0, max_tokens=60, tool_choice="weather")
            model = agents.OpenAIResponsesModel(served.model, client)
            agent = agents.Agent("forecaster", tools=[once], model=model, model_settings=settings, output_type=Report)
            return await agents.Runner.run(agent, QUESTION, max_turns=3)

    agents.set_tracing_disabled(True)
    result = asyncio.run(run())
    assert [item.output for item in result.new_items if item.type == "tool_call_output_item"] == [RESULT]
    assert isinstance(result.final_output, Report)
