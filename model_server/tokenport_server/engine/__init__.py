"""The scheduler and the KV cache's bookkeeping, in plain Python."""
