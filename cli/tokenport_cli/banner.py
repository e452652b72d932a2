"""What a server prints once it is ready."""

import json
import os
import shlex
import subprocess

from tokenport_cli.addresses import Address
from tokenport_server.text.model import ServedModel

_EXAMPLE = {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64}


def _describe(model: ServedModel) -> dict[str, str]:
    info = model.info
    cache_size = f", {info.kv_cache_bytes / 1e6:,.0f} MB" if info.kv_cache_bytes else ""
    return {
        "Model": model.name,
        "Device": info.device,
        "Dtype": f"{info.dtype}, quantized as {info.quantization}" if info.quantization else info.dtype,
        "Runner": info.runner,
        "Context": f"{info.context_length:,} tokens",
        "KV cache": f"{info.kv_cache_tokens:,} tokens{cache_size}",
        "Sampling": ", ".join(f"{name} {value}" for name, value in model.defaults.items()) or "temperature 1.0",
    }


def banner(served: ServedModel | list[str], grpc: Address, http: Address | None) -> str:
    """`served` is the one loaded model, or the names of those that load on first use."""
    rows = {"Models": ", ".join(served)} if isinstance(served, list) else _describe(served)
    rows["gRPC"] = str(grpc)
    if http:
        rows["OpenAI API"] = f"http://{http}/v1"
        url = f"http://{http.reachable()}/v1/chat/completions"
        invitation = "Try it:"
        command = ["curl", url, "-H", "Content-Type: application/json", "-d", json.dumps(_EXAMPLE)]
    else:
        invitation = "For the OpenAI API, put a gateway in front:"
        command = ["tokenport", "gateway", "--backend", str(grpc.reachable())]
    line = subprocess.list2cmdline(command) if os.name == "nt" else shlex.join(command)
    return "\n".join([*(f"{label:<12}{value}" for label, value in rows.items()), "", invitation, f"  {line}"])
