"""Watchpoints, and the limits that keep them from slowing the job."""
