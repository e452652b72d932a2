"""The HTTP gateway. Nothing in this package is public: use its routes or the command line."""
