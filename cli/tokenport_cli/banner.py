"""What a server prints once it is ready."""

import json
import os
import shlex
import subprocess

from tokenport_cli.addresses import Address
from tokenport_cli.site import Site
from tokenport_server.text.encoder import kind_of
from tokenport_server.text.model import ServedModel

_KEY = "%TOKENPORT_API_KEY%" if os.name == "nt" else "${TOKENPORT_API_KEY%% *}"  # the first, if it has several
_EXAMPLES = {
    "generation": ("chat/completions", {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64}),
    "embedding": ("embeddings", {"input": ["Hello!"]}),
    "reranking": ("rerank", {"query": "Where is Oslo?", "documents": ["Lima is in Peru.", "Oslo is in Norway."]}),
}
_TOOL_FORMATS = {
    "template": "as its template shows",
    "response_template": "as its response_template describes",
    "general": "the server's general format",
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
        "Tool calls": _TOOL_FORMATS.get(name := model.template.format.name, f"the {name} format"),
        "Sampling": ", ".join(f"{name} {value}" for name, value in model.defaults.items()) or "temperature 1.0",
    }


def banner(served: ServedModel | list[str], grpc: Address, http: Address | None, site: Site) -> str:
    """`served` is the one loaded model, or the names of those that load on first use."""
    rows = {"Models": ", ".join(served)} if isinstance(served, list) else _describe(served)
    rows["gRPC"] = str(grpc)
    if http:
        rows["OpenAI API"] = f"{site.scheme}://{http}/v1"
        kind = "generation" if isinstance(served, list) else kind_of(served)
        if kind == "generation":
            rows["Playground"] = f"{site.scheme}://{http.reachable()}/"
        route, example = _EXAMPLES[kind]
        url = f"{site.scheme}://{http.reachable()}/v1/{route}"
        invitation = "Try it"
        command = ["curl", url, "-H", "Content-Type: application/json", "-d", json.dumps(example)]
        command += ["--insecure"] if site.tls_cert else []  # a certificate seldom names this address
        key_words = f'-H "Authorization: Bearer {_KEY}"'
    else:
        invitation = "For the OpenAI API, put a gateway in front"
        command = ["tokenport", "gateway", "--backend", str(grpc.reachable())]
        command += ["--backend-ca", "CA_FILE"] if site.tls_cert else []
        command += ["--backend-cert", "CERT_FILE", "--backend-cert-key", "KEY_FILE"] if site.tls_client_ca else []
        key_words = f'--backend-key "{_KEY}"'
    line = subprocess.list2cmdline(command) if os.name == "nt" else shlex.join(command)
    if site.has_keys:
        invitation, line = f"{invitation}, with a key in TOKENPORT_API_KEY", f"{line} {key_words}"
    return "\n".join([*(f"{label:<12}{value}" for label, value in rows.items()), "", f"{invitation}:", f"  {line}"])
