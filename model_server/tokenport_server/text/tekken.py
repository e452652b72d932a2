"""Mistral's tekken.json, for a checkpoint that has no other tokenizer file.

transformers converts the vocabulary. For the rest it needs `mistral-common`, which would hold numpy back.
"""

import json
from pathlib import Path
from typing import TYPE_CHECKING

from tokenport_server.files.locating import read_settings

if TYPE_CHECKING:
    from transformers import TokenizersBackend

# The first control tokens of a file that is too old to list them.
_UNLISTED = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)
_TURNS = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role == 'assistant' %}{{ message.content }}{{ eos_token }}"
    "{% elif message.role == 'system' %}SYSTEM_TURN"
    "{% else %}[INST]INSTRUCTIONS{{ message.content }}[/INST]{% endif %}{% endfor %}"
)
_TEMPLATE = _TURNS.replace("INSTRUCTIONS", "").replace(
    "SYSTEM_TURN", "[SYSTEM_PROMPT]{{ message.content }}[/SYSTEM_PROMPT]"
)
# Version 3 has no turn for the system, whose text opens the user's last turn.
_V3_TEMPLATE = _TURNS.replace("SYSTEM_TURN", "").replace(
    "INSTRUCTIONS",
    "{% if 'user' not in messages[loop.index:] | map(attribute='role') %}"
    "{% for rule in messages if rule.role == 'system' %}{{ rule.content + '\\n\\n' }}{% endfor %}{% endif %}",
)


def load_tekken(copy: Path) -> "TokenizersBackend":
    """With a template for Mistral's turns. It may write to `copy`."""
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

    saved = read_settings(copy)
    if not saved.get("special_tokens"):
        saved["special_tokens"] = [{"rank": rank, "token_str": name} for rank, name in enumerate(_UNLISTED)]
        copy.write_text(json.dumps(saved))
    template = _V3_TEMPLATE if saved["config"].get("version") == "v3" else _TEMPLATE
    pretrained = convert_tekken_tokenizer(str(copy), template)
    pretrained.add_bos_token = True
    return pretrained
