"""The differences that are known and remain. The suite shows them and counts them apart."""

KNOWN_LIMITS = {}
"""By program: the labels of what may differ, and why. Any other difference in it is a failure."""
