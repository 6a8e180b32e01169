"""From a copy of a thread's stack to named frames, by the unwind tables of the job's ELF files."""
