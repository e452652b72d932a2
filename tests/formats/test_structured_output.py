"""Forms, enforced on a real model."""

import datetime
import enum
import json
import re
import uuid
from typing import Annotated, Literal

import grpc
import jsonschema
import pytest
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from tests.rpc.calls import chat, details
from tokenport.v1 import inference_pb2 as pb

Short = Annotated[str, Field(max_length=8)]
Small = Annotated[int, Field(ge=-3, le=40)]


class Closed(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Colour(enum.Enum):
    RED = "red"
    ÉCRU = "écru"


class Cat(Closed):
    kind: Literal["cat"]
    lives: Small


class Dog(Closed):
    kind: Literal["dog"]
    colour: Colour


class Owner(Closed):
    name: Short
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]


class Tree(Closed):
    n: Small
    kids: Annotated[list["Tree"], Field(max_length=1)]


class Chain(Closed):
    on: bool = True
    next: "Chain | None"


def zod(**properties):
    head = {"$schema": "http://json-schema.org/draft-07/schema#", "type": "object"}
    return head | {"properties": properties, "required": list(properties), "additionalProperties": False}


FROM_PYDANTIC = [
    *(
        Owner,
        Tree,
        Chain,
        Cat | Dog,
        Colour,
        Short | None,
        Small | bool,
        tuple[Small, Colour],
        datetime.date,
        uuid.UUID,
    ),
    Annotated[list[Small], Field(min_length=2, max_length=3)],
    Annotated[str, Field(pattern=r"^[A-Z]{2}-\d{3}$")],
    Annotated[int, Field(gt=0, lt=100, multiple_of=7)],
    Annotated[dict[str, bool], Field(max_length=1)],
]
FROM_ZOD = [
    zod(id={"type": "integer", "minimum": -9007199254740991, "maximum": 9007199254740991}),
    zod(note={"type": ["string", "null"], "minLength": 2, "maxLength": 6}),
    zod(a={"type": "string", "enum": ["x", "y"]}, b={"$ref": "#/properties/a"}),
    zod(score={"type": "number", "exclusiveMinimum": 0, "maximum": 1}),
    zod(pair={"type": "array", "items": [{"type": "boolean"}, {"const": 3}], "minItems": 2, "maxItems": 2}),
    zod(tags={"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "null"}}),
]


def ask(question="Answer in JSON.", **fields):
    return pb.GenerateRequest(**{"chat": chat(question), "max_tokens": 40, "temperature": 1, "seed": 1} | fields)


def test_two_hundred_sampled_answers_satisfy_their_schemas(stub):
    schemas = [TypeAdapter(kind).json_schema() for kind in FROM_PYDANTIC] + FROM_ZOD
    forms = [{"json_schema": json.dumps(schema), "strict": True} for schema in schemas]
    calls = [stub.Generate.future(ask(n=10, output_format=form)) for form in forms]
    ended = []
    for schema, call in zip(schemas, calls, strict=True):
        texts = [choice.text for choice in call.result().choices if choice.finish_reason == pb.FINISH_REASON_STOP]
        for text in texts:
            jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
        ended += texts
    assert len(schemas) == 20
    assert len(ended) >= 150
    assert len(set(ended)) >= 80


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ({"regex": r"[a-z]{3}@\d{2} 🦩"}, r"[a-z]{3}@\d{2} 🦩"),
        ({"choices": {"values": ["oui", "non", "peut-être"]}}, "oui|non|peut-être"),
        ({"grammar": 'start: N ("+" N){2} "="\nN: /[1-9]/'}, r"\d\+\d\+\d="),
    ],
)
def test_other_forms_stream_and_equal_the_whole_answer(stub, form, pattern):
    request, texts = ask(n=2, output_format=form), ["", ""]
    for event in stub.GenerateStream(request):
        texts[event.delta.index] += event.delta.text
    assert all(re.fullmatch(pattern, text) for text in texts)
    assert texts == [choice.text for choice in stub.Generate(request).choices]


def test_a_free_answer_is_the_same_beside_constrained_and_refused_ones(stub):
    free = ask("Tell a story.", max_tokens=24)
    alone = stub.Generate(free).choices[0].text
    bound = stub.Generate.future(ask(output_format={"regex": "[0-9]+"}, ignore_eos=True, max_tokens=24))
    beside = stub.Generate.future(free)
    with pytest.raises(grpc.RpcError) as refusal:
        next(stub.GenerateStream(ask(output_format={"json_schema": '{"type": "banana"}'})))
    assert details(refusal.value) == ("INVALID_VALUE", "output_format.json_schema")
    assert beside.result().choices[0].text == alone
    assert re.fullmatch("[0-9]{24}", bound.result().choices[0].text)


def test_min_tokens_holds_back_the_end_but_not_a_finished_form(stub):
    for regex, text in [("7+", "7777"), ("7", "7")]:
        request = ask(output_format={"regex": regex}, min_tokens=4, logit_bias={2: 100})
        (choice,) = stub.Generate(request).choices
        assert (choice.text, choice.finish_reason) == (text, pb.FINISH_REASON_STOP)
