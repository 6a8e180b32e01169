"""The step time, estimated from samples in a job whose steps are not counted."""
