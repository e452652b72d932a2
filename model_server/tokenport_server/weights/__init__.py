"""Sources of tensors: safetensors, GGUF, quantized formats and LoRA."""
