"""Checkpoints, loaded and made to run over a packed batch."""
