"""Quantized layers for transformers' models."""
