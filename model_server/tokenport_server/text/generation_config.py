"""What a checkpoint's generation config asks for besides sampling settings: rules that we keep, and those we refuse."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec

from tokenport_server.errors import StartupError
from tokenport_server.files.locating import read_settings

_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
# Each with its type. A bad word or a biased sequence of several tokens is refused.
_KEPT: dict[str, Any] = {
    "max_length": _Count,
    "min_length": _Count,
    "min_new_tokens": _Count,
    "stop_strings": str | list[str],
    "suppress_tokens": list[_Count],
    "begin_suppress_tokens": list[_Count],
    "bad_words_ids": list[tuple[_Count]],
    "sequence_bias": list[tuple[tuple[_Count], float]],
}
# Each with the value at which it changes nothing.
_REFUSED: dict[str, object] = {
    "constraints": [],
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "force_words_ids": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "max_time": None,
    "mirostat": 0,  # from a GGUF file, as is the next
    "xtc_probability": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "num_return_sequences": 1,
    "token_healing": False,
    "watermarking_config": None,
}
_REFUSED_IF_SAMPLING: dict[str, object] = {"epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None, "typical_p": 1}
_REFUSED_IF_GREEDY: dict[str, object] = {"penalty_alpha": 0}
RULE_NAMES = frozenset([*_KEPT, *_REFUSED, *_REFUSED_IF_SAMPLING, *_REFUSED_IF_GREEDY])

# transformers used to write its own defaults into every config.json, so there they are not the model's choice.
_OLD_DEFAULTS = {"do_sample": False, "max_length": 20, "top_k": 50}


def read_generation_config(folder: Path, config: Mapping[str, Any]) -> dict[str, Any]:
    """As in transformers, a checkpoint that lacks the file may have the same fields in `config`, its config.json."""
    if (file := folder / "generation_config.json").exists():
        return read_settings(file)
    return {name: value for name, value in config.items() if value != _OLD_DEFAULTS.get(name)}


def read_rules(config: Mapping[str, Any]) -> dict[str, Any]:
    """The rules that `settings.with_defaults` applies. Raises StartupError for one that cannot be kept."""
    for name, neutral in (_REFUSED | (_REFUSED_IF_SAMPLING if config.get("do_sample") else _REFUSED_IF_GREEDY)).items():
        if config.get(name) not in (None, neutral):
            raise _refusal(name, "which is not supported")
    rules = {}
    for name, kind in _KEPT.items():
        try:
            if config.get(name):
                rules[name] = msgspec.convert(config[name], kind)
        except msgspec.ValidationError as error:
            raise _refusal(name, f"in a form that is not supported ({error})") from None
    if isinstance(rules.get("stop_strings"), str):
        rules["stop_strings"] = [rules["stop_strings"]]
    # transformers never takes an end token for a bad word.
    if bad_words := {token for (token,) in rules.pop("bad_words_ids", ())}.difference(end_ids(config)):
        rules["suppress_tokens"] = sorted({*bad_words, *rules.get("suppress_tokens", ())})
    return rules


def end_ids(config: Mapping[str, Any]) -> list[int]:
    ids = config.get("eos_token_id")
    return [token for token in (ids if isinstance(ids, list) else [ids]) if isinstance(token, int) and token >= 0]


def _refusal(name: str, problem: str) -> StartupError:
    return StartupError(
        f"The model's generation config sets {name}, {problem}. "
        f"""To serve the model without it, give --generation-defaults '{{"{name}": null}}'."""
    )
