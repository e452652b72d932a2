"""Quantized models: the layer that holds packed weights, and the formats that are read onto it."""
