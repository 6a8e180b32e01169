"""The Python lines of a native sample, from the interpreter's pointer to its current instruction."""
