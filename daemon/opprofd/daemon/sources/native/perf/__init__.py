"""Taking snapshots by perf, which never stops the job."""
