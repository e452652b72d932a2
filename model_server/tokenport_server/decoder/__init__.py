"""The project's own decoder for the Llama, Mistral and Qwen families."""
