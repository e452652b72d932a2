"""Grammars at work on a vocabulary of single bytes, a few words and markers, with no model."""

import json
import re

from tokenport_server.engine.constraint import Grammars
from tokenport_server.engine.messages import CONTROL
from tokenport_server.text.markers import FLAG, Markers
from tokenport_server.text.tools.offer import ToolText

MARKERS = [
    "<tool_call>",
    "</tool_call>",
    "<|python_tag|>",
    "[TOOL_CALLS]",
    "[ARGS]",
    "[CALL_ID]",
    "<think>",
    "</think>",
]
WORDS = [
    b"tool_call",
    b"think",
    b'>\n{"',
    b'"}}',
    b">\n\n",
    b"\n</",
    b"\n</parameter>",
    b'{"name": "',
]  # they straddle markup
END = 256
ENDS = frozenset([END])
PIECES = [bytes([byte]) for byte in range(256)] + [CONTROL + name.encode() for name in ["<end>", *MARKERS]] + WORDS
GRAMMARS = Grammars(PIECES, [END])
AS_TOKENS = Markers({name: END + 1 + index for index, name in enumerate(MARKERS)})
AS_TEXT = Markers({})


def tool(name, properties, required=None, strict=False, **more):
    schema = {
        "type": "object",
        "properties": properties,
        "required": list(properties) if required is None else required,
    }
    return ToolText(name, f"Does {name}.", json.dumps(schema | more), strict)


def encode(text, markers=AS_TEXT):
    parts = re.split(f"({'|'.join(map(re.escape, MARKERS))})", text)
    return [token for part in parts for token in ([markers.tokens[part]] if part in markers.tokens else part.encode())]


def decode(tokens):
    """The text as parsers get it."""
    joined = b"".join(PIECES[token] for token in tokens)
    return FLAG.join(part.decode(errors="replace") for part in joined.split(CONTROL))


def constraint_of(grammar, budget=None):
    constraint = GRAMMARS.constraint(GRAMMARS.compile(grammar.text).result() if grammar else None, budget)
    assert not constraint.error
    return constraint


def allowed(constraint, stop_tokens=ENDS, may_stop=True):
    bits = int.from_bytes(constraint.mask(stop_tokens, may_stop), "little")
    return [token for token in range(len(PIECES)) if bits >> token & 1]


def permits(constraint, token):
    return constraint.mask(ENDS)[token // 8] >> token % 8 & 1


def satisfies(grammar, text, markers=AS_TEXT):
    constraint = constraint_of(grammar)
    for token in encode(text, markers):
        if not permits(constraint, token):
            return False
        constraint.accept(token)
    return bool(permits(constraint, END))


def wander(grammar, random, start=(), limit=600):
    """Random tokens that the grammar allows, leaning to those that close something, and whether they ended."""
    constraint, tokens = constraint_of(grammar), list(start)
    for token in start:
        constraint.accept(token)
    while len(tokens) < limit:
        options = allowed(constraint)
        assert not constraint.error
        token = random.choices(options, [40 if t >= END or t in b'"}],>\n<' else 1 for t in options])[0]
        if token == END:
            return tokens, True
        constraint.accept(token)
        tokens.append(token)
    return tokens, False
