"""The fields that steer generation. Every dialect takes them under the same names."""

from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec

from tokenport.v1 import inference_pb2 as pb
from tokenport_gateway.core.body import Body, Int32, Int64, JsonObject, json_text
from tokenport_gateway.core.errors import invalid, unsupported

_MOST_BIASES = 2**16  # checked here, since converting them is the costly part
_PASSED_ON = (
    *("model", "min_tokens", "stop_token_ids", "ignore_eos", "seed", "temperature", "top_p", "top_k", "min_p"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "priority"),
)


class StructuredOutputs(msgspec.Struct):
    json: JsonObject | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    structural_tag: Any = None


class SamplingBody(Body, kw_only=True):
    stream: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: Int32 | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    seed: Int64 | None = None
    min_tokens: Int32 | None = None
    ignore_eos: bool | None = None
    priority: Int32 | None = None
    stop_token_ids: list[Int32] | None = None
    thinking_budget: Int32 | None = None
    thinking_token_budget: Int32 | None = None
    json_schema: JsonObject | str | None = None
    regex: str | None = None
    choices: list[str] | None = None
    grammar: str | None = None
    guided_json: JsonObject | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    structured_outputs: StructuredOutputs | None = None

    # Other servers' extensions.
    refused: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "allowed_token_ids": (),
        "bad_words": ([],),
        "chat_template": ("",),
        "include_stop_str_in_output": (False,),
        "mirostat": (0,),
        "prompt_embeds": (),
        "prompt_logprobs": (),
        "repeat_penalty": (1,),
        "truncate_prompt_tokens": (),
        "typical_p": (1,),
        "use_beam_search": (False,),
    }

    def request(self, **fields: Any) -> pb.GenerateRequest:
        """Join the shared fields with a dialect's own. A field that is None stays absent."""
        formats = self.formats()
        if len(formats) > 1:
            raise invalid(list(formats)[1], f"give only one of {' and '.join(formats)}.")
        if self.logit_bias and len(self.logit_bias) > _MOST_BIASES:
            raise invalid("logit_bias", f"it has {len(self.logit_bias):,} ids; the limit is {_MOST_BIASES:,}.")
        shared = {name: getattr(self, name) for name in _PASSED_ON}
        shared["logit_bias"] = {_token_id(key): bias for key, bias in (self.logit_bias or {}).items()}
        shared["output_format"] = next(iter(formats.values()), None)
        shared["thinking_budget"] = self.thinking_token_budget if self.thinking_budget is None else self.thinking_budget
        return pb.GenerateRequest(**shared | {name: value for name, value in fields.items() if value is not None})

    def formats(self) -> dict[str, pb.OutputFormat]:
        """The output formats that were asked for, by the field that asked."""
        nested = self.structured_outputs or StructuredOutputs()
        if nested.structural_tag is not None:
            raise unsupported("structured_outputs.structural_tag", "use a grammar instead.")
        spellings: list[tuple[str, Any, Any]] = [
            ("json_schema", self.json_schema, schema_format),
            ("guided_json", self.guided_json, schema_format),
            ("structured_outputs.json", nested.json, schema_format),
            ("structured_outputs.json_object", ANY_OBJECT if nested.json_object else None, schema_format),
            ("regex", self.regex, _regex_format),
            ("guided_regex", self.guided_regex, _regex_format),
            ("structured_outputs.regex", nested.regex, _regex_format),
            ("choices", self.choices, _choices_format),
            ("guided_choice", self.guided_choice, _choices_format),
            ("structured_outputs.choice", nested.choice, _choices_format),
            ("grammar", self.grammar, _grammar_format),
            ("guided_grammar", self.guided_grammar, _grammar_format),
            ("structured_outputs.grammar", nested.grammar, _grammar_format),
        ]
        return {name: build(value) for name, value, build in spellings if value not in (None, "")}

    def params(self) -> dict[str, str]:
        budget = "thinking_budget" if self.thinking_token_budget is None else "thinking_token_budget"
        return {r"output_format.*": next(iter(self.formats()), ""), "thinking_budget": budget}


ANY_OBJECT = '{"type": "object"}'


def schema_format(schema: JsonObject | str, strict: bool | None = None) -> pb.OutputFormat:
    return pb.OutputFormat(json_schema=schema if isinstance(schema, str) else json_text(schema), strict=bool(strict))


def _regex_format(regex: str) -> pb.OutputFormat:
    return pb.OutputFormat(regex=regex)


def _choices_format(values: list[str]) -> pb.OutputFormat:
    return pb.OutputFormat(choices=pb.Choices(values=values))


def _grammar_format(grammar: str) -> pb.OutputFormat:
    return pb.OutputFormat(grammar=grammar)


def _token_id(key: str) -> int:
    try:
        return msgspec.json.decode(key, type=Int32)
    except msgspec.DecodeError:
        raise invalid("logit_bias", f"its keys must be token ids, and {key[:20]!r} is not one.") from None
