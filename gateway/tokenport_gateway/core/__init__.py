"""What the dialects share: reading bodies, calling the model server, streaming and errors."""
