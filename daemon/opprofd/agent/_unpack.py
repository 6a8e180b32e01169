# Never imported: the bootstrap runs this text on a new thread. It imports the agent from the sources that
# the daemon put in place of @SOURCES@, so the job needs no file of ours.
try:
    import os
    import threading

    # A module that this thread is importing would stay locked for ever in a child, so a fork waits for us.
    loader, done = os.getpid(), threading.Event()
    os.register_at_fork(before=lambda: os.getpid() != loader or done.wait(5))

    import binascii
    import json
    import sys
    import zlib
    from importlib import import_module
    from importlib.machinery import ModuleSpec
    from types import ModuleType

    PACKAGE = "_opprofd_agent"
    SCRIPT = "@SCRIPT@"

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
