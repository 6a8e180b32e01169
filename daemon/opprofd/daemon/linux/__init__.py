"""The daemon's readers of /proc and cgroups, and what else it asks of the kernel and glibc."""
