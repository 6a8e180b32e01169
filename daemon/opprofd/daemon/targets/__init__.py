"""Finding a job's processes, naming them, and telling why one cannot be read."""
