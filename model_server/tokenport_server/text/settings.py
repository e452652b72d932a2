"""The numbers that a model has defaults for: their ranges, and where the defaults come from."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from tokenport_server.errors import RequestError, StartupError
from tokenport_server.text.generation_config import RULE_NAMES, read_rules
from tokenport_server.text.request import Request


@dataclass(frozen=True)
class Range:
    low: float
    high: float = math.inf
    whole: bool = False
    above_low: bool = False

    def check(self, name: str, value: object) -> None:
        if not (
            isinstance(value, int if self.whole else int | float)
            and not isinstance(value, bool)
            and self.low <= value <= self.high
            and value != math.inf
            and not (self.above_low and value == self.low)
        ):
            raise RequestError(f"{name} must be {self}, not {value!r}.", name)

    def __str__(self) -> str:
        kind = "a whole number" if self.whole else "a number"
        if self.high < math.inf:
            return f"{kind} from {self.low} to {self.high}"
        return f"{kind} above {self.low}" if self.above_low else f"{kind} of {self.low} or more"


RULES = {
    "temperature": Range(0),
    "top_p": Range(0, 1),
    "top_k": Range(-1, whole=True),
    "min_p": Range(0, 1),
    "presence_penalty": Range(-2, 2),
    "frequency_penalty": Range(-2, 2),
    "repetition_penalty": Range(0, above_low=True),
    "penalty_window": Range(-1, whole=True),
    "max_tokens": Range(0, whole=True),
}


def generation_defaults(generation_config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The operator's values over the checkpoint's. An override of None removes the checkpoint's value."""
    chosen = _in_our_terms(overrides)
    for name, value in sorted(chosen.items()):
        if name not in RULES and not (value is None and name in RULE_NAMES):
            raise StartupError(f"--generation-defaults has no setting {name!r}. It takes {', '.join(RULES)}.")
    merged = {"temperature": 1.0, **_in_our_terms(generation_config), **chosen}
    defaults = {name: merged[name] for name in RULES if merged.get(name) is not None}
    for name, value in defaults.items():
        try:
            (Range(1, whole=True) if name == "max_tokens" else RULES[name]).check(name, value)
        except RequestError as error:
            if name in chosen:
                raise StartupError(f"In --generation-defaults, {error}") from None
            raise StartupError(f"In generation_config.json, {error} Override it with --generation-defaults.") from None
    return defaults | read_rules({**generation_config, **overrides})


def with_defaults(request: Request, defaults: Mapping[str, Any], prompt_size: int, context_length: int) -> Request:
    """The request as the engine is to run it. Its `settings` are `max_tokens`, and fields of `Sampling`."""
    settings = {**{name: defaults[name] for name in RULES if name in defaults}, **request.settings}
    room = context_length - prompt_size
    own_room = defaults.get("max_length", 0) - prompt_size  # it counts the prompt, and a longer one is not held to it
    most = min(max(settings.get("max_tokens", own_room if own_room > 0 else room), request.min_tokens), room)
    fewest = request.min_tokens or defaults.get("min_new_tokens", max(defaults.get("min_length", 0) - prompt_size, 0))
    settings |= {"max_tokens": most, "never_first": tuple(defaults.get("begin_suppress_tokens", ()))}

    bias = dict(request.logit_bias)
    for (token,), value in defaults.get("sequence_bias", ()):
        bias[token] = bias.get(token, 0) + value
    bias |= dict.fromkeys(defaults.get("suppress_tokens", ()), -math.inf)
    return replace(request, settings=settings, min_tokens=min(fewest, most), logit_bias=bias)


def _in_our_terms(values: Mapping[str, Any]) -> dict[str, Any]:
    """Translate the names that transformers uses."""
    values = dict(values)
    if "max_new_tokens" in values:
        values["max_tokens"] = values.pop("max_new_tokens")
    if values.pop("do_sample", None) is False:
        values["temperature"] = 0.0
    return values
