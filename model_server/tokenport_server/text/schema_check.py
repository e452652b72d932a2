"""Checks a finished answer against all of its schema, where the grammar could enforce only a part.

The validator runs in child processes, since a pattern or a web of references can keep it busy without end, and it
cannot be interrupted. Every check begins in a lane that allows it little time. One that needs more starts again in a
lane of its own, so that it holds up only others like it.
"""

import asyncio
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tokenport_server.errors import Reason, RequestError
from tokenport_server.text import schemas
from tokenport_server.text.answer import Delta
from tokenport_server.text.children import Children
from tokenport_server.text.request import Chat, Request

# Of processor time, so that a busy machine fails nothing that an idle one passes.
_QUICK_SECONDS, _SLOW_SECONDS = 0.03, 2


@dataclass(frozen=True, slots=True)
class Wanted:
    """A schema that the grammar does not enforce in full."""

    schema: str
    field: str


class Validators:
    """One model's lanes. No process starts before it is needed."""

    def __init__(self) -> None:
        self._lanes = (_Lane(_QUICK_SECONDS, width=4), _Lane(_SLOW_SECONDS, width=1))

    async def check(self, wanted: Wanted, text: str = "") -> None:
        """Raises RequestError. With no text, it checks only that the validator can read the schema."""
        for lane in self._lanes:
            if (verdict := await lane.ask(wanted.schema, text)) is not None:
                break
        else:
            verdict = {"unreadable": "it is too costly."}
        if problem := verdict.get("unreadable"):
            raise RequestError(f"An answer cannot be checked against `{wanted.field}`: {problem}", wanted.field)
        if problem := verdict.get("broken"):
            raise RequestError(f"The model's answer {problem}", wanted.field, Reason.SCHEMA_MISMATCH)


class SchemaCheck:
    """Follows one request's choices, and checks each as it ends.

    A tool that is not strict is left out: its caller tells the model of a bad argument, and the chat goes on.
    """

    def __init__(self, form: Wanted | None, tools: Mapping[str, Wanted], validators: Validators) -> None:
        self._form = form
        self._tools = tools
        self._validators = validators
        self._deltas: defaultdict[int, list[Delta]] = defaultdict(list)

    @classmethod
    def of(cls, request: Request, replayed: Sequence[Delta], validators: Validators) -> "SchemaCheck | None":
        """None where the grammar leaves nothing to check. `replayed` is what came before a resume."""
        asked, form = request.output_format, None
        if asked and asked.kind == "json_schema":
            field = "output_format.json_schema"
            form = _wanted(schemas.read_object(asked.values[0], field), field)
        offer = request.prompt.offer if isinstance(request.prompt, Chat) else None
        strict = (tool for tool in offer.callable if tool.source.strict) if offer else ()
        found = ((tool.name, _wanted(tool.definition["function"]["parameters"], tool.source.field)) for tool in strict)
        tools = {name: wanted for name, wanted in found if wanted}
        if not form and not tools:
            return None
        check = cls(form, tools, validators)
        check._note(replayed)
        return check

    async def try_form(self) -> None:
        """Refuses a form that no answer could be checked against, before one is made."""
        if self._form:
            await self._validators.check(self._form)

    async def follow(self, deltas: Sequence[Delta]) -> None:
        """Raises RequestError if a choice ends here, and breaks its schema."""
        self._note(deltas)
        for delta in deltas:
            if delta.finish:
                await self._check(self._deltas.pop(delta.index))

    def _note(self, deltas: Sequence[Delta]) -> None:
        for delta in deltas:
            self._deltas[delta.index].append(delta)

    async def _check(self, deltas: list[Delta]) -> None:
        """A choice that the caller's limit or stop string has cut is not reported as whole, and is not checked."""
        if deltas[-1].finish == "tool_calls":
            await self._check_calls(deltas)
        elif deltas[-1].finish == "stop" and self._form and not deltas[-1].stop_string:
            await self._validators.check(self._form, "".join(delta.text for delta in deltas))

    async def _check_calls(self, deltas: list[Delta]) -> None:
        pieces = defaultdict(list)
        for delta in deltas:
            for piece in delta.calls:
                pieces[piece.index].append(piece)
        for call in pieces.values():
            if wanted := self._tools.get(call[0].name):
                await self._validators.check(wanted, "".join(piece.arguments for piece in call))


def _wanted(schema: schemas.Schema, field: str) -> Wanted | None:
    return Wanted(json.dumps(schemas.checkable(schema)), field) if schemas.outruns_grammar(schema) else None


class _Lane:
    def __init__(self, seconds: float, width: int) -> None:
        self._seconds = seconds
        self._threads = ThreadPoolExecutor(width, "schema-check")
        self._children = Children("tokenport_server.text.schema_check_process", most_idle=width)

    async def ask(self, schema: str, text: str) -> dict[str, str] | None:
        """None if the time ran out. A question whose caller leaves before its turn is dropped."""
        question = [schema, text, self._seconds]
        return await asyncio.get_running_loop().run_in_executor(self._threads, self._children.ask, question)
