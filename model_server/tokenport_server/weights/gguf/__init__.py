"""GGUF files, read into transformers models."""
