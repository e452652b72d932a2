"""What runs through transformers."""
