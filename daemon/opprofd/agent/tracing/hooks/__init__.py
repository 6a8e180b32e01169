"""Running our code inside the job's without the job noticing."""
