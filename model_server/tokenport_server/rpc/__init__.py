"""The gRPC service: protobuf in and out, validation, status codes, health and reflection."""
