"""The config of an architecture that transformers reads, with what it leaves out without a word put right."""

from transformers import AutoConfig, PreTrainedConfig

from tokenport_server.files.gguf import GgufFile

_LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}


def read_config(file: GgufFile) -> PreTrainedConfig:
    """Raises ValueError for a model that would be read wrongly."""
    name, metadata = file.architecture, file.metadata
    factor = metadata.get(f"{name}.rope.scaling.factor", 1)
    if (factor not in (0, 1) and name != "gemma3") or any(key.startswith("rope_f") for key in file.tensors):
        raise ValueError(f"rope scaling is not read for the architecture {name!r}")
    if metadata.get("split.count", 0) > 1:
        raise ValueError(f"a split file is not read for the architecture {name!r}")
    config = AutoConfig.from_pretrained(file.path.parent, gguf_file=str(file.path))
    if name in _LAYERS_OF_27B:  # no file states this scale, and llama.cpp too goes by the model's size
        is_27b = config.num_hidden_layers == _LAYERS_OF_27B[name]
        config.query_pre_attn_scalar = config.hidden_size // config.num_attention_heads if is_27b else config.head_dim
    if name == "gemma3" and factor > 1:
        config.rope_parameters["full_attention"] |= {"rope_type": "linear", "factor": factor}
    return config
