"""What is known of each framework: RULES for its Python files and operators, and labels for its native code."""

from opprofd.analysis.classify.frameworks import (
    huggingface,
    jax,
    libraries,
    lightning,
    numpy,
    paddle,
    runtimes,
    stdlib,
    torch,
)
from opprofd.analysis.classify.labels import Label

INSTALLATIONS = [known.INSTALLATION for known in (paddle, torch, jax, numpy)]
"""A name, the files that a process maps, and the distribution. Paddle jobs often load PyTorch, and all NumPy."""
_NATIVE = (torch, paddle, jax, numpy, runtimes)
RULES = [rule for known in (*_NATIVE, huggingface, lightning, libraries, stdlib) for rule in known.RULES]


def label_symbol(symbol: str, file_name: str) -> Label | None:
    """The meaning of a function, by its mangled name and the base name of its file."""
    symbol = symbol.partition(".")[0]  # compilers add .cold, .isra.0 and the like to a function's pieces
    return next(filter(None, (known.label_symbol(symbol, file_name) for known in _NATIVE)), None)


def label_file(path: str) -> Label | None:
    """The meaning of a file's other functions. None: system code, which belongs to its caller."""
    name = path.rpartition("/")[2]
    return torch.label_file(name) or paddle.label_file(name) or runtimes.label_file(path)
