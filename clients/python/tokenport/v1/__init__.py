"""Stubs generated from protos/tokenport/v1 by `make protos`."""
