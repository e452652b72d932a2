"""The fields that steer generation. Every dialect takes them under the same names."""

import json
from typing import Any, Literal

import msgspec

from tokenport.v1 import inference_pb2 as pb
from tokenport_gateway.core.body import Body, Int32, Int64, JsonObject, json_text
from tokenport_gateway.core.chat import template_variables
from tokenport_gateway.core.errors import invalid, unsupported
from tokenport_gateway.core.refusals import GENERATION_FIELDS

_MOST_BIASES = 2**16  # checked here, since converting them is the costly part
_PASSED_ON = (
    *("model", "min_tokens", "stop_token_ids", "ignore_eos", "temperature", "top_p", "top_k", "min_p"),
    *("presence_penalty", "frequency_penalty", "priority", "cache_salt", "add_special_tokens", "skip_special_tokens"),
)
_BUDGETS = ("thinking_budget", "thinking_token_budget", "thinking_budget_tokens", "reasoning_budget_tokens")
_LIMITS = ("n_predict", "num_predict", "max_new_tokens")
_UNLIMITED = (-1, -2)  # the second is Ollama's for "fill the context"


class StructuredOutputs(msgspec.Struct):
    json: JsonObject | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    structural_tag: Any = None
    whitespace_pattern: str | None = None
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None


class SamplingBody(Body, kw_only=True):
    stream: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: Int32 | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    penalty_window: Int32 | None = None
    logit_bias: dict[str, float | bool] | list[tuple[Int32, float | bool]] | None = None
    seed: Int64 | None = None
    min_tokens: Int32 | None = None
    ignore_eos: bool | None = None
    priority: Int32 | None = None
    cache_salt: str | None = None
    max_tokens: Int32 | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[Int32] | None = None
    add_special_tokens: bool | None = None
    skip_special_tokens: bool | None = None
    reasoning_effort: str | None = None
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

    # As llama.cpp, Ollama and transformers spell some of those.
    n_predict: Int32 | None = None
    num_predict: Int32 | None = None
    max_new_tokens: Int32 | None = None
    repeat_penalty: float | None = None
    repeat_last_n: Int32 | None = None
    thinking_budget_tokens: Int32 | None = None
    reasoning_budget_tokens: Int32 | None = None
    think: bool | str | None = None
    format: JsonObject | Literal["json", ""] | None = None
    options: JsonObject | None = None

    refused = GENERATION_FIELDS

    @classmethod
    def gather(cls, data: JsonObject) -> JsonObject:
        """Ollama keeps its sampling fields in `options`. A field at the top level wins."""
        options = data.get("options")
        if not isinstance(options, dict):
            return data
        return options | {name: value for name, value in data.items() if value is not None}

    def request(self, **fields: Any) -> pb.GenerateRequest:
        """Join the shared fields with a dialect's own. A field that is None stays absent."""
        formats = self.formats()
        if len(formats) > 1:
            raise invalid(list(formats)[1], f"give only one of {' and '.join(formats)}.")
        shared = {name: getattr(self, name) for name in _PASSED_ON}
        shared |= {field: getattr(self, name) for field, name in self._spellings().items()}
        if shared["thinking_budget"] == -1:
            shared["thinking_budget"] = None
        shared["seed"] = None if self.seed == -1 else self.seed  # vLLM, llama.cpp and Ollama all take -1 for any seed
        shared["logit_bias"] = self._biases()
        shared["output_format"] = next(iter(formats.values()), None)
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        fields["stop"] = [*(fields.get("stop") or ()), *filter(None, stops)]
        fields["max_tokens"] = self._token_limit(fields.get("max_tokens"))
        request = pb.GenerateRequest(**shared | {name: value for name, value in fields.items() if value is not None})
        if request.HasField("chat") and (hints := self._thinking_hints()):
            request.chat.chat_template_kwargs = json_text(hints | json.loads(request.chat.chat_template_kwargs or "{}"))
        return request

    def _spellings(self) -> dict[str, str]:
        """For each field of the protobuf request that has several names, the one that counts in this body."""
        budget = next((name for name in _BUDGETS if getattr(self, name) is not None), _BUDGETS[0])
        by_alias = self.repeat_penalty is not None and self.repetition_penalty in (None, 1)
        return {
            "thinking_budget": budget,
            "repetition_penalty": "repeat_penalty" if by_alias else "repetition_penalty",
            "penalty_window": "penalty_window" if self.repeat_last_n is None else "repeat_last_n",
        }

    def _token_limit(self, own: int | None) -> int | None:
        """The lowest of the dialect's `own` limit and those under other names, so that each of them holds."""
        own = self.max_tokens if own is None else own
        limits = [] if own is None else [own]
        for name in _LIMITS:
            if (limit := getattr(self, name)) in _UNLIMITED:
                limits.append(2**31 - 1)
            elif limit is not None:
                if limit < 1:
                    raise invalid(name, "it must be 1 or more, or -1 for no limit.")
                limits.append(limit)
        return min(limits, default=None)

    def _biases(self) -> dict[int, float]:
        """llama.cpp also takes a list of pairs, and false for a token that must not come."""
        given = self.logit_bias or {}
        if len(given) > _MOST_BIASES:
            raise invalid("logit_bias", f"it has {len(given):,} ids; the limit is {_MOST_BIASES:,}.")
        biases = {_token_id(key): bias for key, bias in given.items()} if isinstance(given, dict) else dict(given)
        if any(bias is True for bias in biases.values()):
            raise invalid("logit_bias", "a bias must be a number, or false.")
        return {token: -100 if bias is False else bias for token, bias in biases.items()}

    def _thinking_hints(self) -> JsonObject:
        if isinstance(self.think, bool):
            return {"enable_thinking": self.think}
        return json.loads(template_variables(None, self.reasoning_effort or self.think) or "{}")

    def formats(self) -> dict[str, pb.OutputFormat]:
        """The output formats that were asked for, by the field that asked."""
        nested = self.structured_outputs or StructuredOutputs()
        for name in ("structural_tag", "whitespace_pattern", "disable_any_whitespace", "disable_additional_properties"):
            if getattr(nested, name) not in (None, False):
                raise unsupported(f"structured_outputs.{name}", "use a grammar instead.")
        spellings: list[tuple[str, Any, Any]] = [
            ("json_schema", self.json_schema, schema_format),
            ("format", ANY_OBJECT if self.format == "json" else self.format, schema_format),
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
        return {r"output_format.*": next(iter(self.formats()), ""), **self._spellings()}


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
