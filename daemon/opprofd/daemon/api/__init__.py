"""What the daemon serves: gRPC and /metrics."""
