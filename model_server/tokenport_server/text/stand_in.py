"""A tokenizer for random weights, made without any file."""

import string
from collections.abc import Mapping
from itertools import chain, count, islice, product
from typing import Any

import tokenizers

from tokenport_server.errors import StartupError
from tokenport_server.text.tokenizer import Tokenizer


def stand_in_tokenizer(config: Mapping[str, Any]) -> Tokenizer:
    """ASCII characters, then ever longer runs of letters, up to the config's `vocab_size`.

    Every id has text and none ends an answer, so a benchmark sees each token. Different prompts get different ids,
    so that it sees no false prefix hits either.
    """
    from transformers import TokenizersBackend

    size = config.get("vocab_size")
    if not isinstance(size, int) or size < 1:
        raise StartupError("--random-weights needs a vocab_size in config.json.")
    characters = dict.fromkeys("?" + string.ascii_lowercase + " \n" + string.printable.strip())
    runs = ("".join(run) for length in count(2) for run in product(string.ascii_lowercase, repeat=length))
    names = list(islice(chain(characters, runs), size))
    merges = [(name[:-1], name[-1]) for name in names if len(name) > 1]
    vocabulary = {name: token for token, name in enumerate(names)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, unk_token="?"))
    core.decoder = tokenizers.decoders.Fuse()
    return Tokenizer(TokenizersBackend(tokenizer_object=core))
