"""The flags of vLLM and llama.cpp, and what to give tokenport in their place."""

# What to give, and the flags that it stands for.
INSTEAD = {
    "MODEL, with no flag before it": "--model -m --hf-repo -hf",
    "--name": "--served-model-name --alias -a",
    "--context-length": "--max-model-len --ctx-size -c",
    "--kv-cache-size": "--gpu-memory-utilization --kv-cache-memory-bytes",
    "--kv-cache-dtype": "--cache-type-k --cache-type-v -ctk -ctv",
    "--kv-cache-dir": "--slot-save-path",
    "--kv-cache-host-size": "--swap-space --cache-ram",
    "--max-sequences": "--max-num-seqs --parallel -np",
    "--step-tokens": "--max-num-batched-tokens --batch-size --ubatch-size -b -ub",
    "--threads": "-t",
    "--tensor-parallel": "--tensor-parallel-size -tp --tensor-split -ts",
    "--device, or --device-map auto for a model that one GPU cannot hold": (
        "--n-gpu-layers --gpu-layers -ngl --cpu-offload-gb"
    ),
    "--quantize": "--quantization -q",
    "--adapter NAME=PATH": "--enable-lora --lora-modules --lora",
    "--draft-model": "--speculative-config --model-draft -md",
    "--chat-template": "--chat-template-file",
    "--generation-defaults": "--override-generation-config --temp --top-k --top-p --min-p --n-predict",
    "--tls-cert": "--ssl-certfile --ssl-cert-file",
    "--tls-key": "--ssl-keyfile --ssl-key-file",
    "--cors-origin": "--allowed-origins",
    "--image-host": "--allowed-media-domains",
    "--max-images": "--limit-mm-per-prompt",
    "nothing: calls and thoughts are read as the chat template writes them": (
        "--enable-auto-tool-choice --tool-call-parser --reasoning-parser --jinja --reasoning-format"
    ),
    "nothing: that is always on": (
        "--enable-prefix-caching --enable-chunked-prefill --cont-batching --flash-attn -fa --metrics"
    ),
    "nothing: a model's kind is read from its checkpoint": "--task --embeddings --reranking",
}


def advice(flag: str) -> str | None:
    """`flag` may have underscores, and a value after an equals sign."""
    name = flag.partition("=")[0].replace("_", "-")
    ours = next((ours for ours, theirs in INSTEAD.items() if name in theirs.split()), None)
    return ours and f"In its place, give {ours}."
