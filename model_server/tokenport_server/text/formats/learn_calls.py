"""Reads the format of calls off texts that hold calls with known names and arguments."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from tokenport_server.text.formats.description import ID, INDEX, KEY, NAME, Call, Calls, Pairs, type_of
from tokenport_server.text.formats.parser import TurnParser
from tokenport_server.text.formats.shape import Shape
from tokenport_server.text.markers import Markers
from tokenport_server.text.tools.offer import Offer, ToolText, read_offer

Write = Callable[[Sequence[Call]], str]  # from where calls begin to the end of the turn; empty if it cannot

_KEYS, _TEXTS, _NUMBER = ("berth", "quay"), ("Kotka", "Hanko"), 7351
_ARGUMENTS = {_KEYS[0]: _TEXTS[0], _KEYS[1]: _NUMBER}
FIRST, SECOND = Call("a1b2c3d4e", "find_pier", _ARGUMENTS), Call("f5g6h7i8j", "moor_boat", _ARGUMENTS)


def probe_offer() -> Offer:
    types = {key: {"type": type_of(value), "description": "Its place."} for key, value in _ARGUMENTS.items()}
    schema = json.dumps({"type": "object", "properties": types, "required": list(types)})
    offer = read_offer([ToolText(call.name, "Looks up a mooring.", schema) for call in (FIRST, SECOND)])
    assert offer is not None
    return offer


def learn_calls(write: Write, markers: Markers) -> Calls | None:
    """Its `ending` is all that follows the last arguments, the end of the turn included."""
    one = write([FIRST])
    if FIRST.name not in one:
        return None
    pairs = None if _around_json(one) else _learn_pairs(write, markers)
    around = _around_json(one) if pairs is None else one.split(pairs.write(_ARGUMENTS))
    if len(around) != 2:
        return None
    if FIRST.name not in around[0]:
        return _learn_name_last(write, markers) if pairs is None and markers.is_marked(around[0]) else None
    opening, _, naming = with_holes(around[0], markers).partition(NAME)
    two = write([FIRST, SECOND])
    pieces = _around_json(two) if pairs is None else two.split(pairs.write(_ARGUMENTS))
    parallel = len(pieces) == 3 and SECOND.name in pieces[1]
    between = with_holes(pieces[1].partition(SECOND.name)[0], markers) if parallel else None
    ending = with_holes(pieces[-1] if parallel else around[1], markers)
    return Calls(openings=(opening,), namings=(naming,), pairs=pairs, between=between, ending=ending)


def _learn_name_last(write: Write, markers: Markers) -> Calls:
    opening, rest = (with_holes(text, markers) for text in _around_json(write([FIRST])))
    naming, _, ending = rest.partition(NAME)
    pieces = [with_holes(text, markers).partition(NAME)[2] for text in _around_json(write([FIRST, SECOND]))]
    between, ending = pieces[1:] if len(pieces) == 3 else (None, ending)
    return Calls(openings=(opening,), namings=(naming,), name_last=True, between=between, ending=ending)


def reads_back(calls: Calls, write: Write, markers: Markers) -> bool:
    """Whether our parser gets from the text to the calls that it was written from."""
    if calls.name_last and not calls.ending.strip():  # nothing would show that the last name is whole
        return False
    given = [FIRST] if calls.between is None else [FIRST, SECOND]
    parser = TurnParser(Shape(markers, None, (calls, probe_offer())))
    text = parser.feed(markers.flagged(write(given)))
    pieces = parser.take()[1]
    read = ["".join(piece.name + piece.arguments for piece in pieces if piece.index == at) for at in range(len(given))]
    expected = [call.name + json.dumps(call.arguments) for call in given]
    return not text.strip() and parser.called and list(map(squeezed, read)) == list(map(squeezed, expected))


def wants_text(text: str) -> bool:
    """Whether a template that made this of the first call needs its arguments as a string."""
    return FIRST.name not in text or repr(_ARGUMENTS) in text


def squeezed(text: str) -> str:
    return "".join(text.split())


def common_start(markers: Markers, *texts: str) -> str:
    columns = zip(*map(markers.atoms, texts), strict=False)
    return "".join(column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns))


def with_holes(text: str, markers: Markers) -> str:
    for call in (FIRST, SECOND):
        text = text.replace(call.name, NAME).replace(call.id, ID)
    atoms = markers.atoms(text)
    return "".join(atom if markers.is_marker(atom) else re.sub(r"(?<![^\W_])[012]$", INDEX, atom) for atom in atoms)


def _around_json(text: str) -> list[str]:
    """The stretches before, between and after each copy of the arguments as JSON. Empty if there is none."""
    pieces = re.split(r"\s*".join(map(re.escape, re.findall(r'"\w+"|\w+|\S', json.dumps(_ARGUMENTS)))), text)
    return pieces if len(pieces) > 1 else []


def _learn_pairs(write: Write, markers: Markers) -> Pairs | None:
    def written(arguments: dict[str, Any]) -> str:
        text = write([replace(FIRST, arguments=arguments)]).partition(FIRST.name)[2]
        return text.replace(_KEYS[0], KEY).replace(_KEYS[1], KEY)

    # NAME head KEY inner VALUE middle KEY inner VALUE tail
    match = re.fullmatch(
        f"(.*?){KEY}(.*?){_TEXTS[0]}(.*){KEY}\\2{_TEXTS[1]}(.*)", written(dict(zip(_KEYS, _TEXTS, strict=True))), re.S
    )
    if not match:
        return None
    head, inner, middle, tail = match.groups()
    lead = _common_end(markers, head, middle)
    if lead and lead == middle.lstrip():  # the name and each value end alike, as with a quote
        lead = "".join(markers.atoms(lead)[1:]).lstrip()
    middle = middle.removesuffix(lead)
    after = common_start(markers, middle, tail)
    after = after.rstrip() or after
    pairs = Pairs(before=lead + KEY + inner, after=after, separator=middle.removeprefix(after))

    def pair(value: Any) -> str:
        return written({_KEYS[0]: value}).removeprefix(head.removesuffix(lead)).removesuffix(tail.removeprefix(after))

    before, _, after = pair(_NUMBER).partition(str(_NUMBER))
    quote = pairs.before.removeprefix(before)
    if pairs.before.startswith(before) and quote and pairs.after == quote + after:
        if "\\" in quote:  # the arguments are JSON inside a string
            return None
        pairs = replace(pairs, before=before, after=after, quote=quote)
        return replace(pairs, nesting="python" if quote in "'\"" else "pairs")
    if before != pairs.before:  # it names the type, in as many atoms as for a string
        samples, length = (_NUMBER, 0.5, True, None, [_NUMBER], {"a": 1}), len(markers.atoms(before))
        typed = {type_of(value): "".join(markers.atoms(pair(value))[:length]) for value in samples}
        pairs = replace(pairs, typed={kind: text if KEY in text else before for kind, text in typed.items()})
    markup = pair("<b>\n").removeprefix(pairs.before).removesuffix(pairs.after)
    opening, found, close = markup.partition("<b>\n")
    pairs = replace(pairs, shield=(opening, close) if found and opening and close else None, escaped="&lt;b" in markup)
    listed = pair([_TEXTS[1]]).removeprefix(pairs.typed.get("array", pairs.before)).lstrip()
    if item := re.match(re.escape(pairs.before).replace(KEY, r"(\w+)"), listed):
        return replace(pairs, nesting="pairs", item=item[1])
    return replace(pairs, nesting="python" if listed.startswith("['") else "json")


def _common_end(markers: Markers, first: str, second: str) -> str:
    """What stands before each key: from the first marker or bracket that both texts end with, if they have one."""
    pairs = zip(markers.atoms(first)[::-1], markers.atoms(second)[::-1], strict=False)
    atoms = [atom for atom, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)][::-1]
    start = next((at for at, atom in enumerate(atoms) if markers.is_marker(atom) or "<" in atom or "[" in atom), 0)
    return "".join(atoms[start:]).lstrip()
