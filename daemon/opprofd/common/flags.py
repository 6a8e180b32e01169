"""How a parameter appears on the command line, written as `Annotated[type, Option(...)]`."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Argument:
    metavar: str | None = None
    help: str | None = None
    min: int | None = None
    max: int | None = None


@dataclass(frozen=True)
class Option(Argument):
    """By default it is spelled as the parameter's name."""

    name: str | None = None
    alias: str | None = None
    envvar: str | None = None
    hidden: bool = False
