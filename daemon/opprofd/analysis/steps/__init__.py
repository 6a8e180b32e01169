"""The step time: its summary, and its estimate from samples in a job whose steps are not counted."""
