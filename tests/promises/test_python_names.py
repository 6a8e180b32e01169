"""The Python names of the release, with their arguments and public members."""

import asyncio
import contextlib
import enum
import importlib
import inspect
from pathlib import Path

import msgspec.inspect
import pytest

from opprofd.analysis import exports, recording, traces
from opprofd.analysis.loading import load
from opprofd.client import AsyncClient, Client, Collector, Credentials, Fleet, OpprofdError, Report

HERE = Path(__file__).parent
FORMAT1 = HERE.parent / "fixtures" / "format1.opprof"
PACKAGES = ["client", "analysis.exports", "analysis.report", "analysis.recording", "analysis.traces"]
IN_THE_MANUAL = [
    "analysis.loading.load",
    "analysis.exports.formats.FORMATS",
    "analysis.exports.weights.measures",
    "analysis.traces.events.ROW",
]
PROTOCOLS = {"__enter__", "__exit__", "__aenter__", "__aexit__", "__iter__", "__len__", "__getitem__"}


def arguments(function):
    """As they are written in a `def`, without annotations or spaces in the defaults."""
    words = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(word[0] == "*" for word in words):
            words.append("*")
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        name = "_" if parameter.kind is parameter.POSITIONAL_ONLY else parameter.name
        default = getattr(parameter.default, "__name__", repr(parameter.default)).replace(" ", "")
        words.append(stars + name + ("" if parameter.default is parameter.empty else f"={default}"))
    return f"({', '.join(words)})"


def still_takes(before, now):
    """Whether each call that fits the arguments `before` means the same with those `now`."""

    def parse(text):
        positional, defaults, stars = [], {}, set()
        for word in filter(None, text[1:-1].split(", ")):
            name, _, default = word.partition("=")
            if name[0] != "*":
                positional += [] if "keyword-only" in stars else [name]
                defaults[name] = default
            elif name[:2] == "**":
                stars.add("**")
            else:
                stars |= {"keyword-only"} if name == "*" else {"keyword-only", "*"}
        return positional, defaults, stars - {"keyword-only"}

    (order, defaults, stars), (new_order, new_defaults, new_stars) = parse(before), parse(now)
    return (
        (new_order if "*" in stars else new_order[: len(order)]) == order
        and stars <= new_stars
        and all(name in new_defaults and old in ("", new_defaults[name]) for name, old in defaults.items())
        and all(name in defaults or default for name, default in new_defaults.items())
    )


def describe(thing):
    if isinstance(thing, enum.Enum):
        return f"= {thing.value!r}"
    if inspect.isclass(thing) and issubclass(thing, enum.Enum):
        return "enum"
    if inspect.isclass(thing) or (inspect.isroutine(thing) and callable(thing)):
        return "async " * inspect.iscoroutinefunction(thing) + arguments(thing)
    return "value"


def members(name, owner, instance=None):
    """What a builtin base class gives is left out, since it varies with Python."""
    inherited = {
        key for base in owner.__mro__ if not base.__module__.startswith("opprofd") for key in vars(base)
    }
    keys = {*dir(owner), *getattr(owner, "__members__", ()), *(dir(instance) if instance is not None else ())}
    for key in keys - inherited:
        if key in PROTOCOLS and not issubclass(owner, enum.Enum):
            yield f"{name}.{key}", "value"
        elif not key.startswith("_"):
            yield f"{name}.{key}", describe(getattr(owner, key, None))


def fields(name, kind):
    """Every attribute path below a typed document, with what may be found there."""
    for choice in getattr(kind, "types", [kind]):
        for field in getattr(choice, "fields", ()):
            yield f"{name}.{field.name}", "value"
            yield from fields(f"{name}.{field.name}", field.type)
        if hasattr(choice, "item_type"):
            yield from fields(f"{name}[]", choice.item_type)


@pytest.fixture
def instances(tmp_path):
    """Some members exist only on an instance."""
    nowhere = f"unix:{tmp_path}/none"
    with contextlib.ExitStack() as cleanup:
        asyncio.set_event_loop(cleanup.enter_context(contextlib.closing(asyncio.new_event_loop())))
        cleanup.callback(asyncio.set_event_loop, None)
        closable = [
            Client(nowhere),
            Fleet([nowhere]),
            recording.Recording(FORMAT1),
            recording.RecordingWriter(tmp_path / "new.opprof"),
            recording.NodeHistory(tmp_path, 2**30, 10**15),
        ]
        yield [
            *(cleanup.enter_context(contextlib.closing(one)) for one in closable),
            AsyncClient(nowhere),
            Collector(),
            Credentials(),
            OpprofdError("cause", "remedy"),
            exports.Export(tmp_path / "report.html"),
            traces.read_trace(HERE / "stored" / "kernels.json"),
            traces.Header(),
        ]


def test_python_names(released, instances):
    names = [
        f"{package}.{name}"
        for package in PACKAGES
        for name in importlib.import_module(f"opprofd.{package}").__all__
    ]
    by_class, found = {type(instance): instance for instance in instances}, {}
    for name in (f"opprofd.{name}" for name in names + IN_THE_MANUAL):
        module, _, attribute = name.rpartition(".")
        thing = getattr(importlib.import_module(module), attribute)
        found[name] = describe(thing)
        if inspect.isclass(thing):
            found.update(members(name, thing, by_class.get(thing)))
    profile, node = load([FORMAT1]), by_class[Fleet].nodes[0]
    found.update(members("load()", type(profile), profile))
    found.update(members("Fleet().nodes[]", type(node), node))
    found.update(fields("Report()", msgspec.inspect.type_info(Report)))
    found.update({f"FORMATS[{name!r}]": "value" for name in exports.FORMATS})
    found.update({f"EventList().rows[{name!r}]": "value" for name in traces.EventList().rows.dtype.names})

    def kept(before, now):
        (kind, _, taken), (new_kind, _, now_taken) = before.partition("("), now.partition("(")
        return kind == new_kind and (not taken or still_takes(f"({taken}", f"({now_taken}"))

    broken = {
        name: (before, found.get(name))
        for name, before in released("python", found).items()
        if not kept(before, found.get(name, "gone"))
    }
    assert not broken, broken


@pytest.mark.parametrize(
    ("now", "fits"),
    [
        ("(a, b=1, *, c=2, **more)", True),
        ("(a=0, b=1, d=3, c=2, *, e=4, **options)", True),
        ("(b=1, a=0, *, c=2, **more)", False),
        ("(a, *, b=1, c=2, **more)", False),
        ("(a, b=5, *, c=2, **more)", False),
        ("(a, b, *, c=2, **more)", False),
        ("(a, b=1, *, c=2, d, **more)", False),
        ("(a, b=1, **more)", False),
        ("(a, b=1, *, c=2)", False),
    ],
)
def test_only_compatible_arguments_pass(now, fits):
    assert still_takes("(a, b=1, *, c=2, **more)", now) == fits
