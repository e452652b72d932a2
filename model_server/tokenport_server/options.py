"""What an operator chooses about an engine, and what the engine made of it."""

from typing import Literal

from msgspec import Struct

RunnerName = Literal["fused", "paged", "per-sequence"]
EngineName = Literal["tokenport", "llama.cpp"]
Rounding = Literal["q8", "q4", "nf4", "fp4", "int8", "fp8"]
CacheDtype = Literal["int8", "fp8"]

# Sizes and speeds, which replicas on other hardware choose otherwise. They change at most the order of a sum.
SIZING_OPTIONS = (
    *("context_length", "max_sequences", "step_tokens", "threads", "step_timeout", "speculation", "remember_check"),
    *("kv_cache_bytes", "kv_cache_host_bytes", "kv_cache_dir", "kv_cache_dir_bytes"),
)


class EngineOptions(Struct, frozen=True, kw_only=True):
    """None leaves a choice to the engine."""

    path: str  # a local folder or GGUF file: downloading comes before the engine
    adapter: str | None = None  # the folder of a PEFT adapter that every request runs under
    device: str | None = None
    dtype: str | None = None
    quantize: Rounding | None = None
    context_length: int | None = None
    kv_cache_bytes: int | None = None
    kv_cache_dtype: CacheDtype | None = None
    kv_cache_host_bytes: int | None = None
    kv_cache_dir: str | None = None
    kv_cache_dir_bytes: int | None = None
    max_sequences: int | None = None  # in one step
    step_tokens: int | None = None  # one step's token budget
    speculation: bool = True
    repeatable: bool = False  # on a GPU too, a row gets the same bits in any batch
    threads: int | None = None
    step_timeout: float = 60.0  # the most seconds without progress
    tensor_parallel: int = 1  # ranks
    runner: RunnerName | None = None  # the first to try; a model may still fall back from it
    attn_implementation: str | None = None  # one of transformers'; it selects the per-sequence runner
    device_map: Literal["auto"] | None = None  # so does this
    trust_remote_code: bool = False
    random_weights: bool = False
    remember_check: bool = False  # keep a passed check at load in the user's cache folder, and trust one that is there
    engine: EngineName | None = None
    llama_args: tuple[str, ...] = ()  # for the llama-server that is started
    llama_url: str | None = None  # of one that is running
    llama_key: str | None = None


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
