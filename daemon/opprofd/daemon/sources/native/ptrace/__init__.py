"""Taking snapshots by ptrace, where perf is not permitted."""
