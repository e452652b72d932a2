"""What an operator chooses about a model, and what the engine made of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Struct

RunnerName = Literal["fused", "paged", "per-sequence"]
EngineName = Literal["tokenport", "llama.cpp"]
Rounding = Literal["q8", "q4", "nf4", "fp4", "int8", "fp8"]
CacheDtype = Literal["int8", "fp8"]

# Sizes and speeds, which replicas on other hardware choose otherwise. They change at most the order of a sum.
SIZING_OPTIONS = (
    *("context_length", "max_sequences", "step_tokens", "threads", "step_timeout", "speculation", "draft_model"),
    *("kv_cache_bytes", "kv_cache_host_bytes", "kv_cache_dir", "kv_cache_dir_bytes", "packed_cache_bytes"),
    "promised_bytes",
)


class Flag(NamedTuple):
    """Makes a field a setting: a flag, a variable, a key in the config file and a keyword of `Server`."""

    help: str
    kind: str = ""  # how its value is read, where the field's type does not say: see the command line's `settings.py`
    name: str = ""  # if it is not the field's
    default: str = ""  # in words
    metavar: str = ""
    section: str = ""  # of the help


LOADING = "Loading the model"  # these mean nothing for a model that is already in memory
_loading = partial(Flag, section=LOADING)


class EngineOptions(Struct, frozen=True, kw_only=True):
    """None leaves a choice to the engine."""

    path: str  # a local folder or GGUF file: downloading comes before the engine
    adapter: str | None = None  # the folder of a PEFT adapter that every request runs under
    promised_bytes: int = 0  # of the host's free memory, which other models' KV caches have yet to fill

    device: Annotated[str | None, _loading("cpu, mps, cuda or cuda:N.", default="the fastest one here")] = None
    dtype: Annotated[
        str | None, _loading("The type of the weights.", "dtype", default="what suits the model and the device")
    ] = None
    quantize: Annotated[
        Rounding | None,
        _loading("Round the weights as they load. q8 and q4 are the fast ones; nf4, fp4 and int8 use bitsandbytes."),
    ] = None
    draft_model: Annotated[
        str | None,
        _loading("A small model with the same vocabulary, which guesses tokens for this one to check.", "model"),
    ] = None
    packed_cache_bytes: Annotated[
        int | None,
        _loading(
            "Disk for models as the CPU's kernels read them, which the next start maps. 0 keeps none.",
            "size or 0",
            "packed_cache_size",
            "50GB",
        ),
    ] = None
    kv_cache_dir: Annotated[
        str | None,
        _loading("Keep prompts' KV cache in this folder too, for restarts and for other replicas.", "folder"),
    ] = None
    kv_cache_dir_bytes: Annotated[
        int | None, _loading("The most that --kv-cache-dir holds.", "size", "kv_cache_dir_size", "10GB")
    ] = None
    kv_cache_host_bytes: Annotated[
        int | None,
        _loading(
            "Host memory for the prefixes that a GPU's KV cache evicts.",
            "size",
            "kv_cache_host_size",
            "with --kv-cache-dir on a GPU, an eighth of what is free",
        ),
    ] = None
    tensor_parallel: Annotated[int, _loading("Shard the model over this many GPUs or processes.")] = 1
    attn_implementation: Annotated[
        str | None,
        _loading("Take the per-sequence runner, with this attention of transformers', such as sdpa.", metavar="NAME"),
    ] = None
    device_map: Annotated[
        Literal["auto"] | None,
        _loading("Spread the model over every GPU and then the host's memory, on the per-sequence runner."),
    ] = None
    engine: Annotated[
        EngineName | None,
        _loading("What runs a GGUF file. llama.cpp starts the llama-server on the PATH.", default="tokenport"),
    ] = None
    llama_args: Annotated[
        tuple[str, ...],
        _loading(
            "A flag for llama-server, as in --llama-arg=--gpu-layers=20. Repeat it for more.",
            name="llama_arg",
            metavar="FLAG[=VALUE]",
        ),
    ] = ()
    llama_url: Annotated[
        str | None, _loading("A llama-server that already runs MODEL, to use as the engine.", metavar="URL")
    ] = None
    llama_key: Annotated[str | None, _loading("The API key of the server at --llama-url.", "caller's key")] = None
    trust_remote_code: Annotated[bool, _loading("Run Python code that comes with the checkpoint.")] = False
    random_weights: Annotated[bool, _loading("Serve the bare config, to measure speed without a download.")] = False
    step_timeout: Annotated[float, _loading("Kill and restart an engine that makes no progress for so long.")] = 60

    context_length: Annotated[
        int | None, Flag("The most tokens in a prompt and its answer.", default="the model's own")
    ] = None
    kv_cache_bytes: Annotated[
        int | None,
        Flag("Memory for the KV cache, such as 2GB.", "size", "kv_cache_size", "chosen from the free memory"),
    ] = None
    kv_cache_dtype: Annotated[
        CacheDtype | None,
        Flag("Keep keys and values in 8 bits, which makes answers less exact: int8 on a CPU, fp8 on a GPU."),
    ] = None
    max_sequences: Annotated[int | None, Flag("The most sequences in one step.", default="by device")] = None
    step_tokens: Annotated[int | None, Flag("The most tokens in one step.", default="by device")] = None
    speculation: Annotated[
        bool, Flag("Guess the next tokens where an answer repeats earlier text, and check them all in one step.")
    ] = True
    repeatable: Annotated[
        bool,
        Flag("Make seeded answers the same under any load on a GPU, at a cost in speed. On a CPU they already are."),
    ] = False
    threads: Annotated[int | None, Flag("CPU threads for the model.", default="one for each core")] = None
    runner: Annotated[RunnerName | None, Flag("The first runner to try.", default="the fastest that is right")] = None


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    name: Annotated[str, Flag("What requests call the model.", default="its hub id or folder name")]
    engine: EngineOptions  # here, its `path` may still be a hub id
    revision: Annotated[str | None, _loading("A branch, tag or commit on the hub.")] = None
    base: Annotated[str | None, _loading("The base of a PEFT adapter.", "model", default="the one that it names")] = (
        None
    )
    adapters: Annotated[
        Sequence[tuple[str, str]],
        Flag(
            "A LoRA that shares the model's batches, and that requests choose by NAME. Repeat it for more.",
            "named model",
            "adapter",
        ),
    ] = ()
    chat_template: Annotated[
        str | None, Flag("A Jinja or JSON file, or a model whose template to use.", "model", metavar="FILE|MODEL")
    ] = None
    tool_format: Annotated[
        str | None,
        Flag(
            "How the model writes tool calls, such as hermes, llama3, mistral, qwen3-coder or general.",
            default="as its template does",
            metavar="NAME",
        ),
    ] = None
    generation_defaults: Annotated[
        Mapping[str, Any] | None,
        Flag("""Replaces values of the model's generation_config, such as '{"temperature": 0.2}'.""", "json"),
    ] = None


class EngineInfo(Struct, frozen=True, kw_only=True):
    device: str
    dtype: str
    quantization: str = ""  # empty if there is none
    runner: str
    context_length: int
    vocab_size: int  # the model's rows, which may be more or fewer than the tokenizer's
    kv_cache_tokens: int
    kv_cache_bytes: int
    output_size: int = 0  # of an embedder's vectors
