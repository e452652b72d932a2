"""The flags that describe one model, and the options that they make."""

import os
from typing import TYPE_CHECKING, Any, get_args

import click

from tokenport_cli.flags import option, parameters, section, stacked
from tokenport_cli.values import COUNT, TIMEOUT, byte_size, first_key, json_object
from tokenport_server.options import CacheDtype, EngineName, EngineOptions, Rounding, RunnerName

if TYPE_CHECKING:
    from tokenport_server.catalog.load_model import ModelOptions


def _named_path(text: str) -> tuple[str, str]:
    name, _, path = text.partition("=")
    if not (name and path):
        raise ValueError(f"{text!r} is not NAME=PATH.")
    return name, os.path.expanduser(path)  # not every shell expands it after the sign


def _folder(text: str) -> str | None:
    return os.path.abspath(os.path.expanduser(text)) if text else None


# A flag in either list is also a key in the --config file. One in this list is a keyword of `Server` too.
_running_flags = section(
    "Running the model",
    option("--name", help="What requests call the model.", show_default="its hub id or folder name"),
    option(
        "--context-length",
        type=COUNT,
        help="The most tokens in a prompt and its answer.",
        show_default="the model's own",
    ),
    option(
        "--kv-cache-size",
        "kv_cache_bytes",
        type=byte_size,
        metavar="SIZE",
        help="Memory for the KV cache, such as 2GB.",
        show_default="chosen from the free memory",
    ),
    option(
        "--kv-cache-dtype",
        type=click.Choice(get_args(CacheDtype)),
        help="Keep keys and values in 8 bits, which changes answers a little: int8 on a CPU, fp8 on a GPU.",
    ),
    option("--max-sequences", type=COUNT, help="The most sequences in one step.", show_default="by device"),
    option("--step-tokens", type=COUNT, help="The most tokens in one step.", show_default="by device"),
    option(
        "--speculation/--no-speculation",
        default=True,
        help="Guess the next tokens where an answer repeats earlier text, and check them all in one step.",
    ),
    option(
        "--repeatable",
        is_flag=True,
        help="Make seeded answers the same under any load on a GPU, at a cost in speed. On a CPU they already are.",
    ),
    option("--threads", type=COUNT, help="CPU threads for the model.", show_default="one for each core"),
    option(
        "--runner",
        type=click.Choice(get_args(RunnerName)),
        help="The first way to try running the model.",
        show_default="the fastest that is right",
    ),
    option(
        "--adapter",
        "adapters",
        type=_named_path,
        multiple=True,
        metavar="NAME=PATH",
        help="A LoRA that shares the model's batches, and that requests choose by NAME. Repeat it for more.",
    ),
    option("--chat-template", metavar="FILE|MODEL", help="A Jinja or JSON file, or a model whose template to use."),
    option(
        "--tool-format",
        metavar="NAME",
        help="How the model writes tool calls, such as hermes, llama3, mistral, qwen3-coder or general.",
        show_default="as its template does",
    ),
    option(
        "--generation-defaults",
        type=json_object,
        metavar="JSON|FILE",
        help="""Replaces values of the model's generation_config, such as '{"temperature": 0.2}'.""",
    ),
)

# These mean nothing for a model that is already in memory.
_loading_flags = section(
    "Loading the model",
    option("--revision", help="A branch, tag or commit on the hub."),
    option("--base", metavar="MODEL", help="The base of a PEFT adapter.", show_default="the one that it names"),
    option("--device", help="cpu, mps, cuda or cuda:N.", show_default="the fastest one here"),
    option(
        "--dtype",
        type=click.Choice(["bfloat16", "float16", "float32"]),
        help="The type of the weights.",
        show_default="what suits the checkpoint and the device",
    ),
    option(
        "--quantize",
        type=click.Choice(get_args(Rounding)),
        help="Round the weights as they load. q8 and q4 are the fast ones; nf4, fp4 and int8 use bitsandbytes.",
    ),
    option(
        "--kv-cache-host-size",
        "kv_cache_host_bytes",
        type=byte_size,
        metavar="SIZE",
        help="Host memory for the prefixes that a GPU's KV cache evicts.",
        show_default="with --kv-cache-dir on a GPU, an eighth of what is free",
    ),
    option(
        "--kv-cache-dir",
        type=_folder,
        metavar="FOLDER",
        help="Keep prompts' KV cache in this folder too, for restarts and for other replicas.",
    ),
    option(
        "--kv-cache-dir-size",
        "kv_cache_dir_bytes",
        type=byte_size,
        metavar="SIZE",
        help="The most that --kv-cache-dir holds.",
        show_default="10GB",
    ),
    option("--tensor-parallel", type=COUNT, default=1, help="Shard the model over this many GPUs or processes."),
    option(
        "--attn-implementation",
        metavar="NAME",
        help="Run on the per-sequence path with this attention of transformers', such as eager or sdpa.",
    ),
    option(
        "--device-map",
        type=click.Choice(["auto"]),
        help="Spread the model over every GPU and then the host's memory, on the per-sequence path.",
    ),
    option(
        "--engine",
        type=click.Choice(get_args(EngineName)),
        help="What runs a GGUF file. llama.cpp starts the llama-server on the PATH.",
        show_default="tokenport",
    ),
    option(
        "--llama-arg",
        "llama_args",
        multiple=True,
        metavar="FLAG[=VALUE]",
        help="A flag for llama-server, as in --llama-arg=--gpu-layers=20. Repeat it for more.",
    ),
    option("--llama-url", metavar="URL", help="A llama-server that already runs MODEL, to use as the engine."),
    option("--llama-key", type=first_key, metavar="KEY", help="The API key of the server at --llama-url."),
    option("--trust-remote-code", is_flag=True, help="Run Python code that comes with the checkpoint."),
    option("--random-weights", is_flag=True, help="Serve the bare config, to measure speed without a download."),
    option(
        "--step-timeout",
        type=TIMEOUT,
        default=60,
        metavar="SECONDS",
        help="Kill and restart an engine that makes no progress for so long.",
    ),
)

with_model_flags = stacked(_loading_flags, _running_flags)


def model_flags() -> list[click.Parameter]:
    return parameters(with_model_flags)


def running_flags() -> list[click.Parameter]:
    return parameters(_running_flags)


def model_options(
    model: str,
    name: str | None,
    revision: str | None,
    base: str | None,
    adapters: tuple[tuple[str, str], ...],
    chat_template: str | None,
    tool_format: str | None,
    generation_defaults: dict[str, Any] | None,
    **engine: Any,
) -> "ModelOptions":
    from tokenport_server.catalog.load_model import ModelOptions
    from tokenport_server.files.locating import served_name

    return ModelOptions(
        name=name or served_name(model),
        engine=EngineOptions(path=model, **engine),
        revision=revision,
        base=base,
        adapters=adapters,
        chat_template=chat_template,
        tool_format=tool_format,
        generation_defaults=generation_defaults or {},
    )
