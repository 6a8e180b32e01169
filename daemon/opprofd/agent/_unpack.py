# Never imported: the bootstrap runs this text on a new thread. It imports the agent from the sources that
# the daemon put in place of @SOURCES@, so the job needs no file of ours.
try:
    import atexit
    import os
    import sys
    import threading

    PACKAGE = "_opprofd_agent"
    SCRIPT = "@SCRIPT@"

    # A module that this thread is importing would stay locked for ever in a child, so a fork waits for us.
    loader, done = os.getpid(), threading.Event()
    os.register_at_fork(before=lambda: os.getpid() != loader or done.wait(5))

    # So does the job's exit: Python would end this thread where it stands, perhaps with the import lock.
    def at_exit() -> None:
        try:
            if os.getpid() == loader and done.wait(5):
                sys.modules[PACKAGE].stop()
        except Exception:  # the import failed
            pass

    atexit.register(at_exit)
    awaited = [threading.main_thread(), *(thread for thread in threading.enumerate() if not thread.daemon)]
    if not any(thread.is_alive() for thread in awaited):
        raise SystemExit  # the exit has begun, and calls nothing that is registered from now on

    import binascii
    import json
    import zlib
    from importlib import import_module
    from importlib.machinery import ModuleSpec
    from types import ModuleType

    class Importer:
        sources = json.loads(zlib.decompress(binascii.a2b_base64("@SOURCES@")))

        def find_spec(self, name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
            package, *parts = name.split(".")
            if package != PACKAGE:
                return None
            for file in ("/".join([*parts, "__init__.py"]), "/".join(parts) + ".py"):
                if file in self.sources:
                    spec = ModuleSpec(name, self, loader_state=file, is_package=file.endswith("__init__.py"))  # type: ignore[arg-type]
                    spec.origin, spec.has_location = "<memory>/opprofd/agent/" + file, True
                    return spec
            return None

        def create_module(self, spec: ModuleSpec) -> None:
            return None

        def exec_module(self, module: ModuleType) -> None:
            spec = vars(module)["__spec__"]
            exec(compile(self.sources[spec.loader_state], spec.origin, "exec"), vars(module))

    if PACKAGE not in sys.modules:
        sys.meta_path.append(Importer())
    import_module(PACKAGE).start("@METHOD@")
    if SCRIPT:  # the daemon removes it too, unless it has been killed
        os.unlink(SCRIPT)
except BaseException:
    pass
finally:
    if "done" in globals():
        done.set()
