"""Which family describes which `model_type`, and the refusal of a config that says more than its family reads."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenport_server.decoder.description import Decoder
from tokenport_server.decoder.families import (
    gemma,
    gemma4,
    glm4_moe,
    gpt_oss,
    granite,
    lfm2,
    llama,
    ministral3,
    mistral,
    mixtral,
    olmo,
    olmoe,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    qwen3_next,
    qwen3_vl,
    smollm3,
)
from tokenport_server.decoder.families.builder import Model, Options, Unsupported


@dataclass(frozen=True)
class Family:
    describe: Callable[[Model], Decoder]
    norm_offset: float = 0.0  # added to a norm's saved weights
    # Options that change no logit under this config, if `describe` has not read them.
    idle: tuple[str, ...] = ()


# By the `model_type` of the text model.
FAMILIES = {
    "gemma2": Family(gemma.describe, norm_offset=1.0),
    "gemma3_text": Family(gemma.describe, norm_offset=1.0),
    "gemma4_text": Family(gemma4.describe, idle=("vocab_size_per_layer_input", "num_experts", "top_k_experts")),
    "glm4_moe": Family(glm4_moe.describe),
    "gpt_oss": Family(gpt_oss.describe),
    "granite": Family(granite.describe),
    "granitemoe": Family(granite.describe),
    "lfm2": Family(lfm2.describe, idle=("block_ffn_dim_multiplier", "block_multiple_of")),
    "llama": Family(llama.describe),
    "ministral": Family(mistral.describe),
    "ministral3": Family(ministral3.describe),
    "mistral": Family(mistral.describe),
    "mixtral": Family(mixtral.describe),
    "olmo2": Family(olmo.describe),
    "olmo3": Family(olmo.describe),
    "olmoe": Family(olmoe.describe),
    "phi3": Family(phi3.describe, idle=("original_max_position_embeddings",)),
    "qwen2": Family(qwen2.describe),
    "qwen3": Family(qwen3.describe),
    "qwen3_5_moe_text": Family(qwen3_5.describe, norm_offset=1.0),
    "qwen3_5_text": Family(qwen3_5.describe, norm_offset=1.0),
    "qwen3_moe": Family(qwen3_moe.describe),
    "qwen3_next": Family(qwen3_next.describe, norm_offset=1.0),
    "qwen3_vl_text": Family(qwen3_vl.describe),
    "smollm3": Family(smollm3.describe, idle=("use_sliding_window",)),
}

# Models with a vision tower, which give text to their text model as it is.
WRAPPERS = frozenset(
    {"gemma3", "gemma4", "idefics3", "llava", "mistral3", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "smolvlm"}
)

# Options that are about training, tokens or what a call returns, and the sizes of an MLP that no layer may have.
_IDLE = re.compile(
    r"_.*|.*(dropout|pdrop|_token_id|intermediate_size)|(output|router|initializer)_.*"
    r"|use_cache|return_dict|dtype|max_position_embeddings|tie_word_embeddings"
)


def describe(config: Any, context: int, *, tied: bool) -> Decoder:
    """From a text model's config, for sequences of up to `context` tokens. Raises Unsupported."""
    if not (family := FAMILIES.get(config.model_type)):
        raise Unsupported(f"the fused decoder has no family for {config.model_type!r}")
    options = Options(config)
    decoder = family.describe(Model(options, context, tied, family.norm_offset))
    given, defaults = config.to_dict(), {"is_causal": True} | type(config)().to_dict()
    for name in sorted(_heeded(config) & given.keys() - options.read - set(family.idle)):
        if (given[name] or None) != (defaults.get(name) or None) and not _IDLE.fullmatch(name):
            raise Unsupported(f"its {name} is {given[name]!r}")
    return decoder


def _heeded(config: Any) -> set[str]:
    """The options that transformers' code for this model reads. Published configs hold many that nothing does."""
    folder = Path(inspect.getfile(type(config))).parent
    code = (folder / f"modeling_{folder.name}.py").read_text(encoding="utf-8")
    return {"is_causal", *re.findall(r'\bconfig(?:\.|, ")(\w+)', code)}
