"""Prints library functions' bytecode as it stands in memory after use, and what `dis` makes of the original."""

import argparse
import ctypes
import difflib
import dis
import json
import sys
import textwrap

for _ in range(100):
    textwrap.wrap("the quick brown fox " * 9, 30)
    difflib.SequenceMatcher(None, "private thread", "private volatile thread").get_opcodes()
    argparse.ArgumentParser().parse_args([])


def describe(code):
    live = code.co_code
    if sys.version_info >= (3, 11):
        live = ctypes.string_at(id(code) + type(code).__basicsize__, len(live))
    rows = [
        [
            each.offset,
            each.opname,
            each.argval if each.opcode in dis.hasjrel + dis.hasjabs else None,
            each.argval if each.opcode in dis.hasname else None,
        ]
        for each in dis.get_instructions(code)
    ]
    return {"live": live.hex(), "specialised": live != code.co_code, "names": code.co_names, "rows": rows}


kinds = textwrap.TextWrapper, difflib.SequenceMatcher, argparse.ArgumentParser
print(
    json.dumps(
        [
            describe(each.__code__)
            for kind in kinds
            for each in vars(kind).values()
            if hasattr(each, "__code__")
        ]
    )
)
