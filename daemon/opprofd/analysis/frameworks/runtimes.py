"""The code under every framework: the interpreter, thread pools, communication and system libraries."""

import re

from opprofd.analysis.frameworks import labels
from opprofd.analysis.frameworks.labels import Kind, Label

BYTECODE = Label(Kind.BYTECODE, labels.PYTHON)
BINDING = Label(Kind.BINDING, labels.PYTHON)
COLLECTOR = Label(Kind.INTERRUPTION, labels.GARBAGE_COLLECTION)
GIL_WAIT = Label(Kind.INTERRUPTION, labels.GIL_WAIT)
COMMUNICATION = Label(Kind.AREA, labels.COMMUNICATION)
_BLAS_POOL = Label(Kind.POOL, labels.BLAS_SPIN)

_INTERPRETER_SYMBOLS = {
    "_PyEval_EvalFrameDefault": BYTECODE,
    **dict.fromkeys(("collect", "gc_collect_main", "gc_collect_region", "_PyGC_Collect"), COLLECTOR),
    **dict.fromkeys(("take_gil", "PyEval_RestoreThread", "PyEval_AcquireThread"), GIL_WAIT),
}
_FILES = (
    (r"lib(gomp|iomp5|omp)\b", Label(Kind.POOL, labels.OPENMP_SPIN)),
    (r"lib(nccl|gloo|mpi|ucp|uct|fabric|ibverbs)\b", COMMUNICATION),
    (r"lib(cuda|cudart)\b", Label(Kind.AREA, labels.CUDA)),
    (r"(ld-|lib(c|m|mvec|dl|rt|pthread|gcc_s|ffi|jemalloc|tcmalloc\w*)\b|libstdc\+\+)", None),
)


def label_interpreter_symbol(symbol: str) -> Label | None:
    return _INTERPRETER_SYMBOLS.get(symbol.partition(".")[0])


def label_symbol(symbol: str, file_name: str) -> Label | None:
    if symbol in ("blas_thread_server", "exec_blas", "exec_blas_async_wait"):
        return _BLAS_POOL
    return COMMUNICATION if symbol.startswith(("_ZN4gloo", "_ZN4c10d")) else None


def label_file(path: str) -> Label | None:
    folder, _, name = path.rpartition("/")
    if folder.endswith("/lib-dynload"):  # many builds link these modules into the interpreter itself
        return BINDING
    for pattern, label in _FILES:
        if re.match(pattern, name):
            return label
    return Label(Kind.LIBRARY, labels.row_of_file(name))
