"""The file format of pprof."""
