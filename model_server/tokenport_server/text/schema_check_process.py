"""The process that `schema_check` starts. It answers each line with a line, and ends with its input or its time."""

import json
import signal
import sys
from decimal import Decimal
from typing import Any, NoReturn

from jsonschema_rs import Draft201909Validator, Draft202012Validator, ValidationError, ValidationErrorKind

_JSON = json.JSONDecoder(parse_float=Decimal)  # in floats, 0.3 is no multiple of 0.1


def _never_fetch(uri: str) -> NoReturn:
    raise ValueError("only references within the schema are followed")


def _verdict(schema_text: str, text: str) -> dict[str, str]:
    schema, problems = _JSON.decode(schema_text), []
    for draft in (Draft202012Validator, Draft201909Validator):  # the older one has `items` as a list
        try:
            validator = draft(schema, retriever=_never_fetch, validate_formats=False)
            break
        except ValueError as error:
            problems.append(str(error).partition("\n")[0][:300])
    else:
        return {"unreadable": problems[0]}
    try:
        value, _ = _JSON.raw_decode(text.lstrip())
    except json.JSONDecodeError:  # the grammar makes only JSON, so one of the caller's stops has cut this
        return {}
    try:
        validator.validate(value)
    except ValidationError as error:
        if isinstance(error.kind, ValidationErrorKind.BacktrackLimitExceeded):
            return {"unreadable": "a `pattern` is too costly."}
        return {"broken": _explained(_cause(error))}
    return {}


def _cause(error: ValidationError) -> ValidationError:
    """Of a union's options, the one that the grammar followed fails for more than its type or its tag."""
    while isinstance(error.kind, ValidationErrorKind.AnyOf | ValidationErrorKind.OneOfNotValid):
        enforced = {"type", "const", "enum", "required", "additionalProperties"}
        followed = [errors for errors in error.kind.context if all(_keyword(each) not in enforced for each in errors)]
        if not followed or not followed[0]:
            break
        error = followed[0][0]
    return error


def _keyword(error: ValidationError) -> str:
    return str(error.schema_path[-1]) if error.schema_path else error.kind.name


def _explained(error: ValidationError) -> str:
    def pointer(path: list[Any]) -> str:
        return "".join(f"/{step}" for step in path)[-200:]

    message = error.message if len(error.message) <= 300 else f"{error.message[:150]} ... {error.message[-150:]}"
    place = f" at {pointer(error.instance_path)}" if error.instance_path else ""
    return f"breaks the schema's `{_keyword(error)[:100]}` (#{pointer(error.schema_path)}){place}: {message}."


def _main() -> None:
    print("started", flush=True)
    for line in sys.stdin.buffer:
        schema, text, seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # nothing handles its signal, which therefore ends the process
        try:
            verdict = _verdict(schema, text)
        except (ValueError, ArithmeticError, RecursionError):
            verdict = {"unreadable": "the answer is nested too deeply, or holds too large a number."}
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(verdict), flush=True)


if __name__ == "__main__":
    _main()
