"""A request's bytes, as a typed body that protobuf can hold. The model server checks what the values mean."""

import json
import math
import re
from collections.abc import Container, Mapping
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec

from tokenport_gateway.core.errors import ApiError, invalid, unsupported
from tokenport_gateway.core.extent import check_extent
from tokenport_gateway.limits import HttpLimits

Int32 = Annotated[int, msgspec.Meta(ge=-(2**31), le=2**31 - 1)]
Int64 = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
JsonObject = dict[str, Any]

_SURROGATE = re.compile("[\ud800-\udfff]")
_COMPLAINT = re.compile(r"(?P<problem>.*?)(?: - at (?:`key` in )?`\$\.?(?P<path>[^`]*)`)?", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `(\w+)`")


class Body(msgspec.Struct, kw_only=True):
    # Every optional field of a body allows None, since null means absent. Unknown fields are ignored.
    model: str | None = None

    # A request that works, for /docs.
    example: ClassVar[JsonObject] = {}
    # Fields that would change the answer and that we cannot honour, with the values at which they change nothing.
    # One that the body declares is honoured, so bodies can share a table.
    refused: ClassVar[Mapping[str, Container[object]]] = {}

    @classmethod
    def gather(cls, data: JsonObject) -> JsonObject:
        """The body's fields, at the top level."""
        return data

    def params(self) -> Mapping[str, str]:
        """Patterns of paths into the protobuf request, and what this body calls them. The first match counts."""
        return {}

    def param(self, field: str) -> str:
        for pattern, name in self.params().items():
            if match := re.fullmatch(pattern, field):
                return match.expand(name)
        return field


B = TypeVar("B", bound=Body)


def parse(raw: bytes, kind: type[B], limits: HttpLimits) -> B:
    """Read JSON whatever its label says: `curl -d` calls it a form."""
    try:
        if (encoding := json.detect_encoding(raw)) != "utf-8":
            raw = raw.decode(encoding, "surrogatepass").encode(errors="surrogatepass")
        check_extent(raw, limits)
        data = json.loads(raw.decode(errors="surrogatepass"))
    except (ValueError, RecursionError) as error:
        raise ApiError(400, "invalid_json", f"The body is not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise ApiError(400, "invalid_json", "The body must be a JSON object.")
    _check_values(data, ())
    data = kind.gather(data)
    for name, harmless in kind.refused.items():
        if data.get(name) is not None and data[name] not in harmless and name not in kind.__struct_fields__:
            raise unsupported(name, "this is not supported, and ignoring it would change the answer.")
    data |= {name: int(value) for name, value in data.items() if _is_whole(value)}
    try:
        return msgspec.convert(data, kind)
    except msgspec.ValidationError as error:
        raise _complaint(str(error)) from None


def json_text(value: object) -> str:
    """Schemas and arguments travel as text, which keeps their keys in order."""
    return json.dumps(value, ensure_ascii=False)


def _check_values(container: JsonObject | list[Any], path: tuple[str | int, ...]) -> None:
    """Refuse what Python reads but neither JSON nor protobuf can carry."""
    for key, value in container.items() if isinstance(container, dict) else enumerate(container):
        if type(key) is int and (type(value) is int or (type(value) is str and value.isascii())):
            continue  # the usual long lists
        if _is_broken_text(key) or _is_broken_text(value):
            raise invalid(_spell((*path, key)), "the text holds half of a surrogate pair, which is no character.")
        if isinstance(value, float) and not math.isfinite(value):
            raise invalid(_spell((*path, key)), "a number must be finite.")
        if isinstance(value, dict | list):
            _check_values(value, (*path, key))


def _is_whole(value: object) -> bool:
    """JSON has one kind of number, and some languages write 64 as 64.0."""
    return isinstance(value, float) and value.is_integer() and abs(value) <= 2**53


def _is_broken_text(value: object) -> bool:
    return isinstance(value, str) and not value.isascii() and _SURROGATE.search(value) is not None


def _spell(path: tuple[str | int, ...]) -> str:
    spelled = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
    return _SURROGATE.sub("?", spelled.removeprefix("."))


def _complaint(text: str) -> ApiError:
    """msgspec gives the place of a fault only inside its message."""
    match = _COMPLAINT.fullmatch(text)
    assert match is not None  # the pattern fits any text
    problem, path = match["problem"], (match["path"] or "").replace("[...]", "")
    if missing := _MISSING.fullmatch(problem):
        return invalid(f"{path}.{missing[1]}".removeprefix("."), "this field is required.")
    return invalid(path, f"{problem}.")
