"""Chat templates of each kind that models have, with markup that no model has."""

import re
from functools import cache

from tests.text.samples import with_tokens
from tokenport_server.text.template import ChatTemplate

_TOOLS = "{% if tools %}<|turn|>tools\n{{ tools | tojson }}<|over|>{% endif %}"
_EACH_CALL = "{% for call in m.tool_calls %}{% set f = call.function %}CALL{% endfor %}"
_EACH_PAIR = "{% for k, v in f.arguments | items %}PAIR{% endfor %}"
_BARE = "{{ v if v is string else v | tojson }}"
_COMMA = "{{ ', ' if not loop.last }}"
_THOUGHT = "{% if m.reasoning_content %}<|muse|>\n{{ m.reasoning_content }}\n<|mused|>\n{% endif %}"
_OWN_QUOTES = (
    "{% macro show(v) %}{% if v is string %}<|q|>{{ v }}<|q|>"
    "{% elif v is mapping %}{{ '{' }}"
    "{% for k, x in v | items %}{{ k }}:{{ show(x) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is iterable %}[{% for x in v %}{{ show(x) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_NESTED = (
    "{% macro show(v) %}{% if v is mapping %}"
    "{% for k, x in v | items %}<|ns|><{{ k }}>{{ show(x) }}<|ns|></{{ k }}>{% endfor %}"
    "{% elif v is iterable and v is not string %}{% for x in v %}<|ns|><li>{{ show(x) }}<|ns|></li>{% endfor %}"
    "{% elif v is not none %}" + _BARE + "{% endif %}{% endmacro %}"
)


def chat(call="", before="", after="", thought=_THOUGHT, text="{{ m.content }}", prompt="", tools=_TOOLS):
    calls = "{% if m.tool_calls %}" + before + _EACH_CALL.replace("CALL", call) + after + "{% endif %}"
    return (
        tools + "{% for m in messages %}<|turn|>{{ m.role }}{{ '\\n' }}"
        "{% if m.role == 'assistant' %}" + thought + text + calls + "{% else %}{{ m.content }}{% endif %}<|over|>"
        "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant{{ '\\n' }}" + prompt + "{% endif %}"
    )


def pairs(pair):
    return _EACH_PAIR.replace("PAIR", pair)


CHANNELS = (
    "{% if tools %}<|from|>tools<|says|>{{ tools | tojson }}<|next|>{% endif %}"
    "{% for m in messages %}{% if m.role != 'assistant' %}<|from|>{{ m.role }}<|says|>{{ m.content }}<|next|>{% else %}"
    "{% if m.thinking %}<|from|>me<|lane|>notes<|says|>{{ m.thinking }}<|next|>{% endif %}"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    "<|from|>me for=tools.{{ f.name }}<|lane|>work json<|says|>{{ f.arguments | tojson }}<|wait|>"
    "{% else %}<|from|>me<|lane|>reply<|says|>{{ m.content }}{{ '<|done|>' if loop.last else '<|next|>' }}{% endif %}"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}<|from|>me{% endif %}"
)
# Calls, their results and then the answer are all one turn of the model's.
ONE_TURN = (
    _TOOLS + "{% for m in messages if m.role != 'tool' %}"
    "{% if not (loop.previtem and loop.previtem.tool_calls) %}<|turn|>{{ m.role }}{{ '\\n' }}{% endif %}"
    + _THOUGHT
    + _EACH_CALL.replace("CALL", "<|use|>{{ f.name }}<|with|>{{ f.arguments | tojson }}<|used|>")
    + "{% for r in messages if m.tool_calls and r.role == 'tool' %}<|got|>{{ r.content }}<|gotten|>{% endfor %}"
    "{% if m.content %}{{ m.content }}<|over|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt and messages[-1].role != 'tool' %}<|turn|>assistant{{ '\\n' }}{% endif %}"
)
TEMPLATES = {
    "json": chat('<|use|>\n{"tool": "{{ f.name }}", "with": {{ f.arguments | tojson }}}\n<|used|>'),
    "json-list": chat(
        '{"n": "{{ loop.index0 }}", "{{ f.name }}": {{ f.arguments | tojson }}}' + _COMMA, "<|use|>[", "]"
    ),
    "name-last": chat("<|use|>{{ f | tojson(sort_keys=True) }}<|used|>"),
    "json-text": chat("<|use|>{{ f.name }}#{{ call.id }}<|with|>{{ '' + f.arguments }}"),
    "json-bare": chat(
        "{% if loop.index0 %}{{ raise_exception('One call') }}{% endif %}"
        '{"name": "{{ f.name }}", "input": {{ f.arguments | tojson }}}',
        text="{{ m.content if not m.tool_calls }}",
    ),
    "tags": chat("<|use|>{{ f.name }}" + pairs("<|key|>{{ k }}<|is|>" + _BARE + "<|said|>") + "<|used|>"),
    "xml": chat(
        '<run tool="{{ f.name }}">\n' + pairs("<set {{ k }}>\n{{ v }}\n</set>\n") + "</run>\n",
        "<runs>\n",
        "</runs>",
        thought="<|muse|>{{ m.reasoning_content }}<|mused|>",
        prompt="<|muse|>{% if enable_thinking is false %}<|mused|>{% endif %}",
    ),
    "escaped": chat(
        '<run tool="{{ f.name }}">' + pairs("<set {{ k }}>{{ v | e if v is string else v | tojson }}</set>") + "</run>"
    ),
    "typed": chat(
        "<|use|>{{ f.name }}\n" + pairs('<arg {{ k }} text="{{ v is string }}">' + _BARE + "</arg>\n") + "<|used|>"
    ),
    "python": chat(
        "{{ f.name }}(" + pairs("{{ k }}={{ v | tojson if v is string else v }}" + _COMMA) + ")" + _COMMA,
        "<|use|>[",
        "]<|used|>",
    ),
    "attributes": chat('<run tool="{{ f.name }}"' + pairs(" {{ k }}={{ v | tojson }}") + "/>"),
    "own-quotes": _OWN_QUOTES + chat("<|use|>do:{{ f.name }}{{ show(f.arguments) }}<|used|>"),
    "nested": _NESTED + chat("<|use|>{{ f.name }}<|with|>{{ show(f.arguments) }}<|used|>"),
    "wrapped": chat(
        "<|use|>{{ f.name }}<|with|>{{ f.arguments | tojson }}",
        text="{% if m.content %}<reply>{{ m.content }}</reply>{% endif %}",
    ),
    "channels": CHANNELS,
}


@cache
def load(source, *more_tokens, tool_format=None, spelled=False):
    """Each <|word|> is a control token. If `spelled`, only those of the turns are."""
    names = {*re.findall(r"<\|\w+\|>", source), *more_tokens}
    tokenizer = with_tokens(sorted(names & {"<|turn|>", "<|over|>", "<|done|>", "<|wait|>"} if spelled else names), [])
    return tokenizer, ChatTemplate(source, tokenizer, tool_format)
