"""The KV cache's blocks: who holds each one, and which prefixes they cache."""

BLOCK_SIZE = 32  # tokens
