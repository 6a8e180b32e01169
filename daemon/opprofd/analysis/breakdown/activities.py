"""What a thread can be doing, as reports name it, and the states in which the kernel counts its time."""

OPERATOR, PYTHON, NATIVE, GC, COMPILE = WORK = "operator", "python", "native", "gc", "compile"
GPU, COLLECTIVE, DATA, IO, LOCK, SLEEP, GIL, CORE = WAITS = (
    "gpu",
    "collective",
    "data",
    "io",
    "lock",
    "sleep",
    "gil",
    "core",
)
PROFILER = "profiler"
UNKNOWN = "unknown"
ALL = (*WORK, *WAITS, PROFILER, UNKNOWN)

RUNNING, RUNNABLE, SLEEPING = "running", "runnable", "sleeping"
