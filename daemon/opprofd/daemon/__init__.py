"""Everything that touches a live process."""
