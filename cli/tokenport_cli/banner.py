"""What a server prints once it is ready."""

import json
import os
import shlex
import subprocess

from tokenport_cli.addresses import Address
from tokenport_server.text.encoder import kind_of
from tokenport_server.text.model import ServedModel

_EXAMPLES = {
    "generation": ("chat/completions", {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64}),
    "embedding": ("embeddings", {"input": ["Hello!"]}),
    "reranking": ("rerank", {"query": "Where is Oslo?", "documents": ["Lima is in Peru.", "Oslo is in Norway."]}),
}


def _describe(model: ServedModel) -> dict[str, str]:
    info = model.info
    cache_size = f", {info.kv_cache_bytes / 1e6:,.0f} MB" if info.kv_cache_bytes else ""
    rows = {
        "Model": model.name,
        "Device": info.device,
        "Dtype": f"{info.dtype}, quantized as {info.quantization}" if info.quantization else info.dtype,
        "Runner": info.runner,
        "Context": f"{info.context_length:,} tokens",
    }
    if kind_of(model) == "embedding":
        return rows | {"Vectors": f"{info.output_size:,} dimensions"}
    if kind_of(model) == "reranking":
        return rows
    return rows | {
        "KV cache": f"{info.kv_cache_tokens:,} tokens{cache_size}",
        "Sampling": ", ".join(f"{name} {value}" for name, value in model.defaults.items()) or "temperature 1.0",
    }


def banner(served: ServedModel | list[str], grpc: Address, http: Address | None) -> str:
    """`served` is the one loaded model, or the names of those that load on first use."""
    rows = {"Models": ", ".join(served)} if isinstance(served, list) else _describe(served)
    rows["gRPC"] = str(grpc)
    if http:
        rows["OpenAI API"] = f"http://{http}/v1"
        route, example = _EXAMPLES["generation" if isinstance(served, list) else kind_of(served)]
        url = f"http://{http.reachable()}/v1/{route}"
        invitation = "Try it:"
        command = ["curl", url, "-H", "Content-Type: application/json", "-d", json.dumps(example)]
    else:
        invitation = "For the OpenAI API, put a gateway in front:"
        command = ["tokenport", "gateway", "--backend", str(grpc.reachable())]
    line = subprocess.list2cmdline(command) if os.name == "nt" else shlex.join(command)
    return "\n".join([*(f"{label:<12}{value}" for label, value in rows.items()), "", invitation, f"  {line}"])
