"""Traced windows and counted steps, from the agent in the job."""
