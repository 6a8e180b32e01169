"""The sources, each of which fills its own part of a window and fails alone."""
