"""Finding a line in the job's code without waiting for it to run: the optimizer's, or that of --step."""

import os
from collections.abc import Iterable, Iterator

from opprofd.analysis.classify.user_code import is_user_file, short_path
from opprofd.common.errors import NotFoundError, UsageError
from opprofd.common.settings import StepPlace
from opprofd.daemon.sources.cpython import Code
from opprofd.daemon.sources.cpython.modules import Modules
from opprofd.daemon.sources.steps.choosing.functions import Functions
from opprofd.daemon.sources.steps.hardware.probe import Site

# What every optimizer's step goes through, and only when it updates. Wrappers such as Accelerate's,
# GradScaler's and a scheduler's lie outside it.
_OPTIMIZERS = {
    "torch.optim.optimizer": "Optimizer.profile_hook_step.<locals>.wrapper",
    "paddle.optimizer.optimizer": "Optimizer._apply_optimize",
}
_MOST_MODULES = 300
_MOST_CODES = 20_000
_MOST_LISTED = 3


def find_optimizer(
    modules: Modules, loaded: dict[str, int], functions: Functions, framework: str
) -> Site | None:
    for name in sorted(
        _OPTIMIZERS.keys() & loaded, key=lambda name: not name.startswith(framework or "torch")
    )[:1]:
        module, wanted = loaded[name], _OPTIMIZERS[name]
        for code, dotted in modules.functions(module, modules.file_of(module), only="Optimizer").items():
            if dotted == wanted and (function := functions.of(code)):
                return function.entry()
    return None


class PlaceFinder:
    def __init__(self, place: StepPlace, modules: Modules, functions: Functions) -> None:
        self._place, self._modules, self._functions = place, modules, functions
        self._files: dict[int, str] = {}

    def find(self, running: Iterable[Code]) -> Site | None:
        """Raises an error with the remedy. None if the code cannot be made out at the moment."""
        codes = self._codes(list(running))
        if self._place.function:
            function = self._functions.of(self._function(codes))
            site = function.entry() if function else None
        else:
            site = self._line([code for code in codes if self._is_file(code.file)])
        # Python 3.10 keeps one copy of the bytecode of a file's functions that differ only in their names.
        if site and (
            twins := [code for code in codes if code.start == site.code.start and code is not site.code]
        ):
            raise UsageError(
                f"--step: {site.code.function} shares its bytecode with {twins[0].function}",
                "name the line that calls it",
            )
        return site

    def _codes(self, running: list[Code]) -> dict[Code, list[str]]:
        """All that may be meant, each with its dotted names."""
        place, files = self._place, {code.file for code in running}
        codes = {code: [code.function] for code in self._with_nested(running)}
        loaded = self._modules.loaded()
        self._files = {at: self._files.get(at) or self._modules.file_of(at) for at in loaded.values()}
        wanted = [
            (name, module, file)
            for name, module in loaded.items()
            if (file := self._files[module]).endswith(".py")
            if (
                self._is_file(file)
                if place.file
                else is_user_file(file) or place.function.startswith(f"{name}.")
            )
            or (place.function and file in files)
        ]
        for name, module, file in wanted[:_MOST_MODULES]:
            for code, dotted in self._modules.functions(module, file).items():
                codes.setdefault(code, []).append(f"{name}.{dotted}")
        for code, names in codes.items():  # a script's module is called __main__
            names.append(f"{os.path.basename(code.file).removesuffix('.py')}.{code.function}")
        return codes

    def _with_nested(self, codes: list[Code]) -> Iterator[Code]:
        seen: set[Code] = set()
        while codes and len(seen) < _MOST_CODES:
            if (code := codes.pop()) not in seen:
                seen.add(code)
                yield code
                if self._is_file(code.file) if self._place.file else is_user_file(code.file):
                    codes += self._modules.nested(code)

    def _is_file(self, file: str) -> bool:
        wanted = os.path.normpath(self._place.file)
        if os.path.isabs(wanted) and not os.path.isabs(file):  # before 3.9 a script's path is as it was typed
            return wanted.endswith(f"/{os.path.normpath(file)}")
        return f"/{os.path.normpath(file)}".endswith(f"/{wanted.lstrip('/')}")

    def _function(self, codes: dict[Code, list[str]]) -> Code:
        name = self._place.function
        found = _prefer_users(
            [code for code in codes if any(f".{each}".endswith(f".{name}") for each in codes[code])]
        )
        if not found:
            raise NotFoundError(
                f"--step: the job has no Python function {name}",
                "check the name, put its module before it, or give FILE:LINE",
            )
        if len(found) > 1:
            listed = _listed(
                f"{code.function} at {short_path(code.file)}:{code.first_line}" for code in found
            )
            raise UsageError(
                f"--step: {name} could be {listed}", "put its class or module before it, or give FILE:LINE"
            )
        return found[0]

    def _line(self, codes: list[Code]) -> Site | None:
        file, line, _ = self._place
        codes = _prefer_users(codes)
        files = {code.file for code in codes}
        if not files:
            raise NotFoundError(f"--step: the job has no code from {file}", "check the file's name")
        if len(files) > 1:
            raise UsageError(f"--step: {file} could be {_listed(files)}", "give more of its path")
        # The line of a `def` means the function. Any other means the outermost code that has it.
        codes.sort(key=lambda code: (code.first_line != line or code.function.endswith(">"), code.first_line))
        for code in codes:
            if code.first_line <= line:
                if (function := self._functions.of(code)) is None:
                    return None
                if code.first_line == line and not code.function.endswith(">"):
                    return function.entry()
                if site := function.site_of_line(line):
                    return site
        raise NotFoundError(
            f"--step: line {line} of {file} has no code that can still run", "name a line of the loop's body"
        )


def _prefer_users(codes: list[Code]) -> list[Code]:
    return [code for code in codes if is_user_file(code.file)] or codes


def _listed(names: Iterable[str]) -> str:
    ordered = sorted(names)
    return " or ".join([*ordered[:_MOST_LISTED], *["others"] * (len(ordered) > _MOST_LISTED)])
