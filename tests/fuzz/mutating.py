"""Small random changes to an input. Those that know its form get past the first check, to the code behind it."""

import json
import random

from google.protobuf.descriptor import FieldDescriptor

from opprofd.analysis.window.merge import is_repeated
from tests.support.traces import AWKWARD_NAMES

SEPARATOR = b"\n--part--\n"
"""Between the files or packets of one input."""

_EDGES = [0, 1, -1, 2, 7, 1000, 10**9, 10**12, 10**18]
_EDGES += [
    sign * (2**bits - less)
    for bits in (15, 31, 32, 44, 56, 62, 63, 64)
    for less in (0, 1)
    for sign in (1, -1)
]
_FLOATS = [0.0, 0.5, -1.5, 1e-320, 1e18, 1e308, -1e308, float("inf"), float("nan")]
_TEXTS = [*AWKWARD_NAMES, "", " ", "\0", "²", "-1", "[", "[[1], 2]", "{}", "[/b]", "9" * 5000, "(" * 3000]
_TEXTS += ["1e999", "nan", "0s", "9" * 30 + "h", "~nobody-at-all/x", "a{99999999999999999999}", "a/" * 3000]
_TOKENS = [
    b'"',
    b"\\",
    b"{",
    b"}",
    b"[",
    b"]",
    b",",
    b":",
    b" ",
    b"\xff",
    b"\\ud800",
    b"e999999999",
    b"-",
    b".",
]


def mutate_bytes(data, rng):
    data = bytearray(data or b"\0")
    for _ in range(rng.choice((1, 1, 2, 4, 16))):
        # Padding means nothing, and is most of an ELF file or a database.
        places = [rng.randrange(len(data)) for _ in range(8)]
        at = next((place for place in places if data[place]), places[0])
        size, how = rng.choice((1, 2, 4, 8)), rng.randrange(10)
        if how < 3:
            data[at] ^= 1 << rng.randrange(8)
        elif how < 5:
            data[at : at + size] = rng.randbytes(size)
        elif how < 8:
            at -= at % size
            data[at : at + size] = (rng.choice(_EDGES) % 256**size).to_bytes(size, "little")
        elif how == 8:
            data[at : at + 8 * size] = data[places[1] : places[1] + 8 * size] or b"\0"
        elif rng.random() < 0.3:
            del data[at + 1 :]
    return bytes(data)


def mutate_text(data, rng):
    at, how = rng.randint(0, len(data)), rng.randrange(5)
    if how == 0:
        return mutate_bytes(data, rng)
    if how == 1:
        return data[:at] + data[at + rng.choice((1, 5, 100, len(data))) :]
    piece = rng.choice(_TOKENS) if how < 4 else data[at : at + rng.randint(1, 30)]
    # A long run shows what is recursive or quadratic.
    return data[:at] + piece * rng.choice((1, 1, 1, 3000, 100_000 // max(len(piece), 1))) + data[at:]


def mutate_json(data, rng):
    if rng.random() < 0.8:
        try:
            return json.dumps(mutate_tree(json.loads(data), rng)).encode()
        except (ValueError, RecursionError):
            pass
    return mutate_text(data, rng)


def mutate_tree(tree, rng):
    """Changes lists and dictionaries in place."""
    root = [tree]
    places, waiting = [], [root]
    for holder in waiting:
        keys = list(holder) if isinstance(holder, dict) else range(len(holder))
        places += [(holder, key) for key in keys]
        waiting += [holder[key] for key in keys if isinstance(holder[key], dict | list)]
    for holder, key in rng.sample(places, min(len(places), rng.choice((1, 1, 2, 6)))):
        other, other_key = rng.choice(places)
        holder[key] = _changed(holder[key], other[other_key], rng)
    holder, key = rng.choice(places)
    if holder is not root and rng.random() < 0.2:
        del holder[key]
    return root[0]


def _changed(value, other, rng):
    how = rng.random()
    if how < 0.2 and not isinstance(other, dict | list):
        return other
    if how < 0.3:
        return rng.choice([None, True, [], {}, [[]], "\ud800", *map(rng.choice, (_EDGES, _FLOATS, _TEXTS))])
    if isinstance(value, list):
        return value + value[: rng.randint(0, 20)]
    return value if isinstance(value, dict) else _like(value, rng)


def _like(value, rng):
    if isinstance(value, bool):
        return not value
    if isinstance(value, str):
        at = rng.randint(0, len(value))
        return rng.choice((rng.choice(_TEXTS), value[:at], value[:at] + rng.choice(_TEXTS) + value[at:]))
    if isinstance(value, bytes):
        return mutate_bytes(value, rng)
    edge = rng.choice(_FLOATS if isinstance(value, float) else _EDGES)
    return edge if value is None else rng.choice((edge, edge, 0, value + 1, -value, value * 1000))


def mutate_message(message, rng):
    """Changes one field of a protobuf message, at any depth. It may be one that was not set."""
    present = [field for field, _ in message.ListFields()]
    fields = present if present and rng.random() < 0.7 else message.DESCRIPTOR.fields
    nested = [field for field in fields if field.message_type]
    field = rng.choice(nested if nested and rng.random() < 0.5 else fields)
    value = getattr(message, field.name)
    if rng.random() < 0.1:
        message.ClearField(field.name)
    elif field.message_type and field.message_type.GetOptions().map_entry:
        value[rng.choice(_TEXTS)] = rng.choice(_TEXTS)
    elif field.message_type and is_repeated(field):
        row = (
            value[rng.choice((0, rng.randrange(len(value))))] if value and rng.random() < 0.9 else value.add()
        )
        mutate_message(row, rng)
    elif field.message_type:
        mutate_message(value, rng)
    else:
        _set(message, field, rng)


def _set(message, field, rng):
    value = getattr(message, field.name)
    try:
        if not is_repeated(field):
            setattr(message, field.name, _like(value, rng))
        else:
            value.append(_like("" if field.type == FieldDescriptor.TYPE_STRING else 1, rng))
    except (ValueError, TypeError):  # it does not fit the field
        message.ClearField(field.name)


def in_parts(*mutators):
    """For an input of several parts: each has its mutator, and the last serves for the rest."""

    def mutate(data, rng):
        parts = data.split(SEPARATOR)
        index = rng.randrange(len(parts))
        parts[index] = mutators[min(index, len(mutators) - 1)](parts[index], rng)
        return SEPARATOR.join(parts)

    return mutate


def mutants(target, seeds, seed):
    """An endless and repeatable series: the seeds, and then each of them changed a few times over."""
    rng = random.Random(seed)
    yield from seeds
    while True:
        data = rng.choice(seeds)
        for _ in range(rng.choice((1, 1, 2, 3))):
            data = target.mutate(data, rng)
        yield data
