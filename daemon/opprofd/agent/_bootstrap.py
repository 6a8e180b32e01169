# Never imported: the daemon fills in the @NAMES@ and has the job's main thread run this text, in __main__.
# An exception that left it would kill the job, and any name may be the job's own: so it catches everything,
# binds nothing and uses no plain builtin. A fork inherits queued calls, hence the PID.
try:
    if f"{__import__('posix').getpid()}" == "@PID@" and f"{__import__('time').time_ns():020}" < "@DEADLINE@":
        # Before 3.12 this may run in a subinterpreter, whose end would abort the job if it held our thread.
        try:
            __import__("_signal").signal(1, None)  # sets nothing, and is a ValueError in a subinterpreter
        except __import__("builtins").TypeError:
            __import__("threading")  # it takes the thread that first imports it for the main one
            __import__("_thread").start_new_thread(__import__("builtins").exec, ("@UNPACK@", {}))
except:  # noqa: E722
    pass
