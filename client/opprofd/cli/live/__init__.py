"""A profiling session from its start to its summary, and the screens that it shows."""
