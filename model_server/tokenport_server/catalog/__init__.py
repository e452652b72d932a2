"""Which models are offered and loaded."""
