"""The model families that the fused decoder runs. `table.py` lists them."""
