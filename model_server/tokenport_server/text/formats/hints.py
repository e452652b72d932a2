"""What we go by where rendering shows nothing: formats by name, and markup that a template or a tokenizer mentions."""

import re
from dataclasses import replace

from tokenport_server.errors import StartupError
from tokenport_server.text.formats.description import Calls, Pairs, Thought, Wrapping
from tokenport_server.text.markers import Markers

GENERAL = "general"


def _json_each(opening: str, closing: str) -> Calls:
    head = f'{opening}\n{{"name": "'
    tail = f"}}\n{closing}"
    return Calls(openings=(head,), namings=('", "arguments": ',), between=f"{tail}\n{head}", ending=tail)


def _json_list(opening: str, closing: str = "", last: str = "}") -> Calls:
    head = '{"name": "'
    return Calls(
        openings=(f"{opening}[{head}",),
        namings=('", "arguments": ',),
        between=f"{last}, {head}",
        ending=f"{last}]{closing}",
    )


NAMED = {
    "hermes": _json_each("<tool_call>", "</tool_call>"),
    "llama3": Calls(openings=('{"name": "',), namings=('", "parameters": ',), between=None, ending="}"),
    "mistral": replace(_json_list("[TOOL_CALLS]", last=', "id": "«id»"}'), short_ids=True),
    "mistral-args": Calls(openings=("[TOOL_CALLS]",), namings=("[ARGS]",), between="[TOOL_CALLS]", short_ids=True),
    "mistral-ids": Calls(
        openings=("[TOOL_CALLS]",), namings=("[CALL_ID]«id»[ARGS]",), between="[TOOL_CALLS]", short_ids=True
    ),
    "qwen3-coder": Calls(
        openings=("<tool_call>\n<function=",),
        namings=(">\n",),
        pairs=Pairs(before="<parameter=«key»>\n", after="\n</parameter>", separator="\n"),
        between="\n</function>\n</tool_call>\n<tool_call>\n<function=",
        ending="\n</function>\n</tool_call>",
    ),
    "python": Calls(
        openings=("<|tool_call_start|>[",),
        namings=("(",),
        pairs=Pairs(before="«key»=", separator=", ", quote='"', nesting="python"),
        between="), ",
        ending=")]<|tool_call_end|>",
    ),
    "sections": Calls(
        openings=("<|tool_calls_section_begin|><|tool_call_begin|>functions.",),
        namings=(":«index»<|tool_call_argument_begin|>",),
        between="<|tool_call_end|><|tool_call_begin|>functions.",
        ending="<|tool_call_end|><|tool_calls_section_end|>",
        history_id="functions.«name»:«index»",
    ),
}


def named(name: str) -> Calls:
    if name != GENERAL and name not in NAMED:
        raise StartupError(f"--tool-format takes {', '.join(NAMED)} or {GENERAL}, not {name!r}.")
    return NAMED.get(name, NAMED["hermes"])


def calls(listing: str, plain: str, markers: Markers, source: str) -> tuple[str, Calls] | None:
    """For a template that lists tools and renders no call. Its prompt is `listing` with tools, and `plain` without."""
    found = []
    for name, form in NAMED.items():
        own = {atom for text in form.markup() for atom in markers.atoms(text) if markers.is_marker(atom)}
        told = form.pairs is None or form.pairs.quote or form.pairs.before.partition("«")[0] in source
        if own and told and all(marker in markers.tokens or marker in source for marker in own):
            found.append((all(marker in listing for marker in own), len(own), name))
    new = [atom for atom in markers.atoms(listing) if markers.is_marker(atom) and atom not in plain]
    tag = next((marker for marker in new if re.search("(?i)call", marker) and marker[1] != "/"), None)
    if found and (tag is None or max(found)[0]):
        return max(found)[2], NAMED[max(found)[2]]
    if tag is None:
        return None
    closing = f"{tag[0]}/{tag[1:]}" * (f"{tag[0]}/{tag[1:]}" in listing)
    if re.search(rf"{re.escape(tag)}(\s*\[|[^.<]*\b(list|array)\b)", listing):
        form = _json_list(tag, closing)  # a model that is only told of a token may spell it out, without its bars
        spelled = form.openings[0].replace(tag, tag.replace("|", ""))
        return "template", replace(form, openings=tuple(dict.fromkeys([*form.openings, spelled])))
    return ("template", _json_each(tag, closing)) if closing else None


def thought(source: str, markers: Markers) -> Thought | None:
    """A pair of tags that is named for thinking, in the template or else among the tokens."""
    for text in (source, " ".join(markers.tokens)):
        if tag := re.search(r"(?i)([<\[])/?((?:\w+[:|_])?(?:think|thinking|thought|reasoning)(?::\w+)?[>\]])", text):
            opening, close = f"{tag[1]}{tag[2]}", f"{tag[1]}/{tag[2]}"
            if markers.is_marker(opening) and (close in text or opening == "<think>"):
                return Thought(opening, close)
        for tag in re.finditer(r"<\|?(?:begin|start)(_(?:of_)?(?:think|thinking|thought)\|?>)", text):
            if close_tag := re.search(rf"<\|?end{re.escape(tag[1])}", text):
                return Thought(tag[0], close_tag[0])
    return None


def wrapping(source: str) -> Wrapping | None:
    """Tags that the template tells the model to put its answer in."""
    tags = re.search(r"(<(response|answer)>)[^<]{0,40}(</\2>)", source)
    return Wrapping((tags[1],), tags[3]) if tags else None


def with_variants(form: Calls, around: Wrapping, markers: Markers, source: str) -> tuple[Calls, Wrapping]:
    """Adds what models write in place of their template's own markup."""
    opening, naming = form.openings[0], form.namings[0]
    if opening == '{"name": "':
        # Models copy "type" from the tool's definition, and borrow the token that is meant for built-in tools.
        bare = (opening, '{"type": "function", "name": "')
        tags = [tag for tag in ("<|python_tag|>",) if tag in markers.tokens or tag in source]
        return replace(form, openings=(*bare, *(tag + text for tag in tags for text in bare))), around
    atoms = markers.atoms(naming)
    if (
        markers.is_marked(opening)
        or len(atoms) < 3
        or not (markers.is_marker(atoms[0]) and markers.is_marker(atoms[-1]))
    ):
        return form, around
    # A message's header has a recipient, a channel and a content type. Models write the first two in either order,
    # may put a token before the type, and may say a few words on that channel before they call.
    channel, body = atoms[0] + atoms[1], atoms[-1]
    kind = "".join(atom for atom in atoms[2:-1] if not markers.is_marker(atom)).strip()
    kinds = ("", f" {kind}", *(f"{gap}<|constrain|>{pad}{kind}" for gap in (" ", "") for pad in ("", " ")))
    namings = (naming, *(lead + text + body for lead in (channel, "") for text in kinds))
    form = replace(form, openings=(opening, channel + opening), namings=tuple(dict.fromkeys(namings)))
    if not around.opens:
        return form, around
    typed = (around.opens[0].removesuffix(body) + text + body for text in kinds if around.opens[0].endswith(body))
    return form, replace(around, opens=tuple(dict.fromkeys([*around.opens, channel + body, *typed])))
