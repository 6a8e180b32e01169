"""Tying operators to Python lines and layers, by following the training thread."""
