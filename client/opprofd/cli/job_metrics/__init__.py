"""`top --metrics`: each job's verdict across its nodes, for Prometheus."""
