"""Finding a draft model, and making sure that its tokens are the large model's."""

from pathlib import Path

from tokenport_server.errors import StartupError
from tokenport_server.files.gguf import read_gguf
from tokenport_server.files.locating import is_gguf, locate, read_settings
from tokenport_server.files.peft_adapter import is_adapter
from tokenport_server.files.recipe import read_recipe
from tokenport_server.options import EngineOptions
from tokenport_server.text.gguf_tokenizer import load_gguf_tokenizer
from tokenport_server.text.tokenizer import Tokenizer, load_tokenizer

_MOST_PADDING = 1024  # tokens that one has past the other's last: sizes in one family are rounded up differently


def locate_draft(name: str, options: EngineOptions) -> Path:
    """Raises StartupError."""
    if not options.speculation:
        raise StartupError("--draft-model does not go with --no-speculation. Leave one of them out.")
    try:
        path = locate(name, None, "config" if options.random_weights else "everything", options.trust_remote_code)
    except StartupError as error:
        raise StartupError(f"--draft-model: {error}") from error
    if is_adapter(path) or read_recipe(path):
        raise StartupError(f"--draft-model takes a whole model that generates text, and {name} is not one.")
    return path


def check_vocabulary(draft: Path, options: EngineOptions, served: Tokenizer) -> None:
    """Added tokens may differ, since a family's releases give new names to reserved ones. Raises StartupError."""
    if is_gguf(draft):
        own = load_gguf_tokenizer(read_gguf(draft))
    else:
        own = load_tokenizer(draft, read_settings(draft / "config.json"), options.trust_remote_code)
    added = own.markers.keys() | served.markers.keys()
    pairs = enumerate(zip(own.pieces, served.pieces, strict=False))
    if abs(own.size - served.size) > _MOST_PADDING:
        difference = f"they have {own.size:,} and {served.size:,} tokens"
    elif other := next(((token, pair) for token, pair in pairs if pair[0] != pair[1] and token not in added), None):
        first, second = (piece.decode(errors="backslashreplace") for piece in other[1])
        difference = f"token {other[0]:,} is {first!r} in one and {second!r} in the other"
    else:
        return
    raise StartupError(
        f"The draft model {options.draft_model} has another vocabulary than {options.path}: {difference}. "
        "Give --draft-model a small model of the same family."
    )
