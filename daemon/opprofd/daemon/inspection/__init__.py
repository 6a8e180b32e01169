"""One-off looks at a host or a job: what `ps`, `check` and `dump` show."""
