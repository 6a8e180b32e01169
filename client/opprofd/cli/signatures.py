"""A click command from a function's signature. A parameter typed as a dataclass stands for all of its fields.

typer does much the same, but installing it upgrades a job's pydantic and rich.
"""

import dataclasses
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import click

from opprofd.cli.options import SettingFlags
from opprofd.common.errors import UsageError
from opprofd.common.flags import Argument, Option
from opprofd.common.settings import SETTINGS, Setting

_INTERRUPTED = 130
_FINDING_A_PID = "`opprofd ps` lists the jobs and their PIDs"


class _Command(click.Command):
    """It has help for its arguments too."""

    def __init__(self, name: str, arguments: list[Argument], **settings: Any) -> None:
        super().__init__(name, **settings)
        self.arguments = [(argument.metavar or "", argument.help or "") for argument in arguments]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.BadParameter as error:
            wanted = (error.param.metavar or "") if isinstance(error.param, click.Argument) else ""
            if "PID" not in wanted:
                raise
            if isinstance(error, click.MissingParameter):
                raise UsageError(f"{self.name} needs {wanted.rstrip('.')}", _FINDING_A_PID) from None
            raise UsageError(error.message.replace("integer range", "PID"), _FINDING_A_PID) from None
        except click.UsageError as error:
            if self.name == "trace" and "extra argument" in error.message:
                raise UsageError("trace takes no PID", "use `opprofd attach PID --trace`") from None
            raise

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["[OPTIONS]", *(metavar for metavar, _ in self.arguments)]

    def format_help_text(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        super().format_help_text(ctx, formatter)
        if self.arguments:
            with formatter.section("Arguments"):
                formatter.write_dl(self.arguments)


def as_command(function: Callable[..., None], **context_settings: Any) -> click.Command:
    groups: dict[str, tuple[Callable[..., Any], list[inspect.Parameter]]] = {}
    parameters: list[inspect.Parameter] = []
    declared = inspect.signature(function, eval_str=True).parameters
    for name, parameter in declared.items():
        group: Any = parameter.annotation
        if group is SettingFlags:
            others = [setting for setting in SETTINGS.values() if setting.keyword not in declared]
            groups[name] = _given_settings, list(map(_setting_parameter, others))
        elif isinstance(group, type) and dataclasses.is_dataclass(group):
            groups[name] = group, list(inspect.signature(group).parameters.values())
        parameters += groups[name][1] if name in groups else [parameter]

    def call(**given: Any) -> None:
        flags = {
            name: list(value) or None if type(value) is tuple else value for name, value in given.items()
        }
        for name, (build, members) in groups.items():
            flags[name] = build(**{member.name: flags.pop(member.name) for member in members})
        try:
            function(**flags)
        except KeyboardInterrupt:  # which click would call a failure
            sys.exit(_INTERRUPTED)

    forms = [get_args(parameter.annotation)[1] for parameter in parameters]
    return _Command(
        function.__name__,
        [form for form in forms if not isinstance(form, Option)],
        callback=call,
        params=list(map(_as_parameter, parameters)),
        help=inspect.getdoc(function),
        context_settings=context_settings,
    )


def _setting_parameter(setting: Setting) -> inspect.Parameter:
    has_opposite = setting.type.in_flags is bool and setting.default is None
    option = Option(
        f"{setting.flag}/--no-{setting.flag[2:]}" if has_opposite else setting.flag,
        setting.short_flag,
        metavar=setting.type.metavar,
        help=f"{setting.help} Default: {setting.unset}." if setting.unset else setting.help,
    )
    annotation = Annotated[setting.type.in_flags, option]  # type: ignore[name-defined]
    return inspect.Parameter(
        setting.keyword, inspect.Parameter.KEYWORD_ONLY, default=setting.default, annotation=annotation
    )


def _given_settings(**flags: Any) -> dict[str, Any]:
    defaults = {setting.keyword: setting.default for setting in SETTINGS.values()}
    return {keyword: value for keyword, value in flags.items() if value != defaults[keyword]}


def _as_parameter(parameter: inspect.Parameter) -> click.Parameter:
    kind, form = get_args(parameter.annotation)
    if get_origin(kind) in (Union, UnionType):  # with None
        kind = get_args(kind)[0]
    if many := get_origin(kind) is list:
        (kind,) = get_args(kind)
    settings: dict[str, Any] = {"metavar": form.metavar, "required": parameter.default is parameter.empty}
    if not settings["required"] and not many:
        settings["default"] = parameter.default
    if kind is Path:
        settings["type"] = click.Path(path_type=Path)
    elif kind is not bool:
        settings["type"] = kind if form.min is None else click.IntRange(form.min, form.max)
    if not isinstance(form, Option):
        return click.Argument([parameter.name], nargs=-1 if many else 1, **settings)
    spellings = filter(None, [form.name or f"--{parameter.name.replace('_', '-')}", form.alias])
    return click.Option(
        [parameter.name, *spellings],
        help=form.help,
        hidden=form.hidden,
        envvar=form.envvar,
        show_envvar=True,
        show_default=bool(settings.get("default")),
        multiple=many,
        **({"is_flag": True} if kind is bool else {}),
        **settings,
    )
