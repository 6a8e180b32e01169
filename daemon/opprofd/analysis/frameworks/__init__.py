"""From native symbols and file names to operators: a file for each framework."""

from opprofd.analysis.frameworks import jax, numpy, paddle, runtimes, torch
from opprofd.analysis.frameworks.labels import Label

_SYMBOL_RULES = (
    torch.label_symbol,
    paddle.label_symbol,
    jax.label_symbol,
    numpy.label_symbol,
    runtimes.label_symbol,
)


def label_symbol(symbol: str, file_name: str) -> Label | None:
    """The meaning of a function, by its mangled name and the base name of its file."""
    symbol = symbol.partition(".")[0]  # compilers add .cold, .isra.0 and the like to a function's pieces
    return next(filter(None, (rule(symbol, file_name) for rule in _SYMBOL_RULES)), None)


def label_file(path: str) -> Label | None:
    """The meaning of a file's other functions. None: system code, which belongs to its caller."""
    name = path.rpartition("/")[2]
    return torch.label_file(name) or paddle.label_file(name) or runtimes.label_file(path)
