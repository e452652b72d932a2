"""A schema's `pattern`, from JavaScript's or Python's syntax to the Rust one that llguidance reads."""

import re

_PIECE = re.compile(
    r"""\\[pPxu]\{[\w=]*\} | \\.?
    | \[\^\] | \[ (?:\\. | \[:[a-z]+:\] | [^\]\\])* \]?
    | \(\?<?[=!] | \{[\d,]+\} | .""",
    re.VERBOSE | re.DOTALL,
)
_IN_CLASS = re.compile(r"\\. | \[:[a-z]+:\] | .", re.VERBOSE | re.DOTALL)
_ESCAPES = {r"\0": r"\x00", r"\<": "<", r"\>": ">"}
_RESPELLED = _ESCAPES | {"[^]": r"[\s\S]", "{": r"\{"}
_RESPELLED_IN_CLASS = _ESCAPES | {"[": r"\[", r"\b": r"\x08"}
_LOOK_AROUND = ("(?=", "(?!", "(?<=", "(?<!")
_BACK_REFERENCES = {f"\\{name}" for name in "k123456789"}


def in_rust_syntax(pattern: str) -> tuple[str, bool]:
    """The pattern, and whether it is exact. Without its look-around or its back-references, it matches more."""
    kept, exact = [], True
    depth = 0  # of the groups from a look-around inwards
    for piece in _PIECE.findall(pattern):
        if depth:
            depth += piece.startswith("(") - (piece == ")")
        elif piece in _BACK_REFERENCES:
            return "", False
        elif piece in (*_LOOK_AROUND, r"\b", r"\B"):
            kept.append("(?:)")
            exact, depth = False, int(piece in _LOOK_AROUND)
        elif piece.startswith("[") and piece not in _RESPELLED:
            kept += ["[", *(_RESPELLED_IN_CLASS.get(part, part) for part in _IN_CLASS.findall(piece, 1))]
        else:
            kept.append(_RESPELLED.get(piece, piece))
    return "".join(kept), exact
