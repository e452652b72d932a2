"""Each operation as a torch reference, a Triton kernel and a CPU kernel."""
