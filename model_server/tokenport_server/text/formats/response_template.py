"""What a tokenizer's `response_template` says of a format. transformers defines it, for its own parser.

Its regular expressions say what to accept, and we must also write and enforce. So each is turned into the plainest text
that it matches, and calls are learned from such texts as they are from a chat template's.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from tokenport_server.errors import StartupError
from tokenport_server.text.formats.description import Call, Calls, Pairs, Thought, Wrapping, to_json
from tokenport_server.text.formats.learn_calls import learn_calls, reads_back, squeezed
from tokenport_server.text.markers import Markers

Spec = Mapping[str, Any]

_THOUGHT_FIELDS = ("reasoning_content", "thinking", "reasoning")


def check(spec: Any) -> None:
    from transformers.utils.chat_parsing.response_templates import load_response_template

    try:
        load_response_template(spec)
    except (ValueError, TypeError) as error:
        raise StartupError(f"The response_template in tokenizer_config.json is not valid: {error}") from error


def thought(spec: Spec) -> Thought | None:
    field = _field(spec, *_THOUGHT_FIELDS)
    opening, close = _anchor(field, "open"), _anchor(field, "close")
    return Thought(opening, close) if opening.strip() and close.strip() else None


def wrapping(spec: Spec) -> Wrapping | None:
    field = _field(spec, "content")
    return Wrapping((opening,), _anchor(field, "close")) if (opening := _anchor(field, "open")).strip() else None


def ends(spec: Spec, markers: Markers, inside: Iterable[str]) -> tuple[str, ...]:
    """The control tokens that close the answer, and have no use `inside` a turn."""
    field, inner = _field(spec, "content"), markers.tokens_in(inside)
    given = field.get("close", [])
    texts = [given] if isinstance(given, str) else [*given, field.get("close_pattern", "").replace("\\", "")]
    return tuple(token for token in markers.tokens_in(texts) if token in markers.hidden and token not in inner)


def calls(spec: Spec, markers: Markers) -> Calls | None:
    field = _field(spec, "tool_calls")

    def write(given: Sequence[Call]) -> str:
        if field.get("transform_each") or field.get("content") == "python-call-list":
            return _region(field, given[0], f"[{', '.join(_body(field, call) for call in given)}]")
        return "".join(
            _region(field, call, _body(field, call)) for call in given[: None if field.get("repeats") else 1]
        )

    learned = learn_calls(write, markers) if field else None
    return learned if learned and reads_back(learned, write, markers) else None


def with_variant(spec: Spec, own: Calls, markers: Markers) -> Calls:
    """Adds the way that a model opens a call, which is not always the way that its chat template does."""
    other = calls(spec, markers)
    if other is None or other.pairs != own.pairs or not markers.is_marked(other.openings[0]):
        return own
    known = set(map(squeezed, (*own.openings, *own.namings)))
    openings, namings = (
        [text for text in texts if squeezed(text) not in known] for texts in (other.openings, other.namings)
    )
    return replace(own, openings=(*own.openings, *openings), namings=(*own.namings, *namings))


def _field(spec: Spec, *names: str) -> Spec:
    fields = spec.get("fields", {})
    return next((fields[name] for name in names if name in fields), {})


def _region(field: Spec, call: Call, body: str) -> str:
    return _anchor(field, "open", name=call.name, id=call.id) + body + _anchor(field, "close", name=call.name)


def _body(field: Spec, call: Call) -> str:
    content, options = field.get("content"), field.get("content_args", {})
    if content == "python-call-list":
        keywords = Pairs(before="«key»=", separator=", ", quote='"', nesting="python")
        return f"{call.name}({keywords.write(call.arguments)})"
    if content == "xml-inline":
        texts = {key: value if isinstance(value, str) else to_json(value) for key, value in call.arguments.items()}
        return "".join(_example(options.get("tag_pattern", ""), key=key, value=text) for key, text in texts.items())
    transform = field.get("transform")
    function = transform.get("function", transform) if isinstance(transform, dict) else None
    function = (
        function if isinstance(function, dict) else {"name": "{content.name}", "arguments": "{content.arguments}"}
    )
    if function.get("arguments") != "{content}":
        name, arguments = (str(function.get(key, key)).strip("{}").rpartition(".")[2] for key in ("name", "arguments"))
        return to_json({name: call.name, arguments: call.arguments})
    if options.get("unquoted_keys") and (quotes := options.get("string_delims")):
        return f"{{{Pairs(before='«key»:', separator=',', quote=quotes[0][0], nesting='pairs').write(call.arguments)}}}"
    return to_json(call.arguments)


def _anchor(field: Spec, side: str, **groups: str) -> str:
    given = field.get(side) or _example(field.get(f"{side}_pattern", ""), **groups)
    return given if isinstance(given, str) else given[0]


def _example(pattern: str, **groups: str) -> str:
    """The plainest text that a pattern matches, with these texts for its named groups. Empty if that is not plain."""

    def text(items: Any) -> str:
        return "".join(item(str(kind), value) for kind, value in items)

    def item(kind: str, value: Any) -> str:
        if kind == "SUBPATTERN":
            return numbered[value[0]] if value[0] in numbered else text(value[3])
        if kind.endswith("_REPEAT"):
            return text(value[2]) * min(value[0], 100) if value[0] else ""
        if kind in ("BRANCH", "IN"):
            return text(value[1][0]) if kind == "BRANCH" else text(value[:1])
        simple = {"CATEGORY_SPACE": " ", "CATEGORY_DIGIT": "0", "CATEGORY_WORD": "a"}
        return chr(value) if kind == "LITERAL" else simple.get(str(value), "") if kind == "CATEGORY" else ""

    try:
        parsed = _parser.parse(pattern)
    except re.error:  # it has syntax that only the `regex` package knows
        return ""
    numbered = {number: groups[name] for name, number in parsed.state.groupdict.items() if name in groups}
    return text(parsed)
