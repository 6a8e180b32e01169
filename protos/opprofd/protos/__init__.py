"""The wire format: protobuf messages and the gRPC service."""
