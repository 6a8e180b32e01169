"""Our disassembler, against that of each version."""

import json
import random
import subprocess

import pytest

from opprofd.daemon.sources.cpython import Code
from opprofd.daemon.sources.cpython.layouts import LAYOUTS
from opprofd.daemon.sources.cpython.opcodes import disassemble
from opprofd.daemon.sources.steps.choosing.functions import Function
from tests.support.jobs import JOBS
from tests.support.needs import need_python
from tests.tools import opcodes


@pytest.mark.matrix
def test_the_table_is_up_to_date():
    assert opcodes.TABLE.read_text() == opcodes.render(need_python)


@pytest.mark.matrix
@pytest.mark.parametrize("version", LAYOUTS, ids=str)
def test_specialised_bytecode_reads_as_the_original(version):
    cases = json.loads(subprocess.check_output([need_python(f"3.{version[1]}"), JOBS / "disassembled.py"]))
    assert any(case["specialised"] for case in cases) == (version >= (3, 11))
    for case in cases:
        rows = [
            [offset, name, target, next((case["names"][index] for index in names), None)]
            for offset, name, target, names, _ in disassemble(version, bytes.fromhex(case["live"]))
        ]
        assert rows == case["rows"]


@pytest.mark.parametrize("version", LAYOUTS, ids=str)
def test_any_bytes_give_sites_inside_the_code_or_nothing(version):
    chance, loops = random.Random(0), 0
    known = [opcode for opcode in range(256) if disassemble(version, bytes([opcode, 0]))]
    for _ in range(300):
        data = bytes(
            byte
            for _ in range(chance.randint(1, 80))
            for byte in (chance.choice(known), chance.randrange(12))
        )
        function = Function(
            None, Code(0, 0, len(data), "f.py", "f", 1, version, b""), disassemble(version, data)
        )
        loops += len(function.loops)
        for site in (function.entry(), function.site_of_line(1), *(loop.site for loop in function.loops)):
            assert 0 <= site.offset < len(data)
    assert loops
