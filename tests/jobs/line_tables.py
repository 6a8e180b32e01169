"""Prints the line tables of seeded random functions, with the interpreter's own reading of each."""

import dis
import json
import random
import sys

STATEMENTS = (
    "x = 1",
    "f(a,{gap} b,{gap} c)",
    "for i in x:{gap}\n  y = g(i)",
    "while x:{gap}\n  x -= 1",
    "try:{gap}\n  f()\n except E as e:{gap}\n  g()",
    "with x as y:{gap}\n  f(y)",
    "x = (a if{gap} b else{gap} c)",
    "x = [" + "a.b, " * 200 + "]",
    "x = (" + " " * 300 + "a +{gap} b)",
)


def table(seed):
    chance = random.Random(seed)
    gaps = ["\n" * chance.choice((0, 1, 2, 5, 130, 300, 5000)) for _ in range(chance.randrange(1, 12))]
    body = "".join(f"{gap} {chance.choice(STATEMENTS).format(gap=gap)}\n" for gap in gaps)
    space = {}
    exec(f"{gaps[-1]}def f(x):\n{body}", space)
    code = space["f"].__code__
    is_old = sys.version_info < (3, 10)
    lines = dis.findlinestarts(code) if is_old else [(start, line) for start, _, line in code.co_lines()]
    return {
        "table": (code.co_lnotab if is_old else code.co_linetable).hex(),
        "first_line": code.co_firstlineno,
        "size": len(code.co_code),
        "starts": [(start, line) for start, line in lines if line is not None],
    }


if __name__ == "__main__":
    print(json.dumps([table(seed) for seed in range(int(sys.argv[1]))]))
