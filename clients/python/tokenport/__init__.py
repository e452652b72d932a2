"""The Python client of tokenport."""
