"""The model server. Nothing in this package is public: use the gRPC API or the command line."""
