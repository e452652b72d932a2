"""Turn one planned step into tensors, and the logits into tokens."""
