"""Charging stacks to the rows of the operator table."""

from collections import Counter
from functools import lru_cache
from typing import NamedTuple

from opprofd.analysis.classify.labels import KERNEL, POOL_WORK, PYTHON, Label, LabelKind
from opprofd.analysis.window import OTHER
from opprofd.common.text import storable
from opprofd.daemon.sources.native.unwind.walk import NativeStack
from opprofd.protos.v1.native_pb2 import NativeSamples

MOST_ROWS = 500


class Charge(NamedTuple):
    row: str
    """Takes the self time."""
    operators: frozenset[str] = frozenset()
    """These take total time too."""
    pool: str = ""
    """The thread pool that it is working for or with."""
    named: bool = True
    """False: an operator may be among the frames that are missing."""


@lru_cache(maxsize=4096)
def charge_of(stack: NativeStack, in_kernel: bool) -> Charge:
    kinds = [label.kind for label in stack.labels]
    if (
        LabelKind.PRELUDE in kinds
        and LabelKind.OPERATOR in kinds[(prelude := kinds.index(LabelKind.PRELUDE)) :]
    ):
        opened = kinds.index(LabelKind.OPERATOR, prelude)
        labels = stack.labels[:prelude] + stack.labels[opened + 1 :]
        return charge_of(NativeStack(labels, stack.whole), in_kernel)
    under_python = LabelKind.BYTECODE in kinds
    inner = stack.labels[: kinds.index(LabelKind.BYTECODE)] if under_python else stack.labels
    operators = frozenset(label.name for label in stack.labels if label.kind == LabelKind.OPERATOR)
    pool = _first(inner, LabelKind.POOL) or ""
    row = _first(inner, LabelKind.OPERATOR, LabelKind.INTERRUPTION) or _first(inner[::-1], LabelKind.ROUTINE)
    if pool and not under_python and kinds[-1] == LabelKind.POOL:  # one of the pool's own threads
        if row is None:
            return Charge(pool) if kinds[0] == LabelKind.POOL else Charge(POOL_WORK, pool=pool)
        return Charge(row, operators)
    row = row or _first(inner, LabelKind.AREA)
    if row is None and not under_python and not stack.whole:
        return Charge(_first(inner[:1], LabelKind.LIBRARY, LabelKind.CORE) or OTHER, named=False)
    if row is None:
        row = KERNEL if in_kernel else _outside_frameworks(inner, under_python)
    return Charge(row, operators, pool)


def _outside_frameworks(inner: tuple[Label, ...], under_python: bool) -> str:
    library = _first(inner[::-1], LabelKind.LIBRARY) or _first(inner[::-1], LabelKind.CORE)
    return library or (PYTHON if under_python or _first(inner, LabelKind.BINDING) else OTHER)


def _first(labels: tuple[Label, ...], *kinds: LabelKind) -> str | None:
    return next((label.name for label in labels if label.kind in kinds), None)


class OperatorTally:
    """One process's samples since the last window."""

    def __init__(self) -> None:
        self._ns: Counter[Charge] = Counter()
        self._samples: Counter[str] = Counter()
        self._parallel: dict[str, dict[Charge, int]] = {}
        self.samples = self.unnamed = 0

    @property
    def total_ns(self) -> int:
        return self._ns.total()

    def add(self, stack: NativeStack, in_kernel: bool, weight_ns: int) -> bool:
        charge = charge_of(stack, in_kernel)
        self._ns[charge] += weight_ns
        self._samples[charge.row] += 1
        self.samples += 1
        self.unnamed += not charge.named
        return charge.named

    def add_time(self, charge: Charge, ns: int) -> None:
        """Time that no sample stands for."""
        if ns > 0:
            self._ns[charge] += ns

    def move_to(self, table: NativeSamples) -> None:
        self._share_out_pool_work()
        self_ns: Counter[str] = Counter()
        total_ns: Counter[str] = Counter()
        for charge, ns in self._ns.items():
            self_ns[charge.row] += ns
            for name in charge.operators | {charge.row}:
                total_ns[name] += ns
        for name, _ in total_ns.most_common()[MOST_ROWS:]:
            if name != OTHER:
                del total_ns[name]
                total_ns[OTHER] += self_ns[name]
                self_ns[OTHER] += self_ns[name]
                self._samples[OTHER] += self._samples[name]
        for name, ns in total_ns.most_common():
            table.operators.add(
                name=storable(name), samples=self._samples[name], self_ns=self_ns[name], total_ns=ns
            )
        self._ns.clear()
        self._samples.clear()
        self.samples = self.unnamed = 0

    def _share_out_pool_work(self) -> None:
        """A pool's threads carry no operator, so they follow the threads that were seen using the pool."""
        users: dict[str, dict[Charge, int]] = {}
        for charge, ns in self._ns.items():
            if charge.pool and charge.row != POOL_WORK:
                users.setdefault(charge.pool, {})[charge] = ns
        self._parallel |= users  # a window in which no user was seen follows the one before
        work = {pool: self._ns.pop(Charge(POOL_WORK, pool=pool), 0) for pool in self._parallel}
        all_work_ns = sum(work.values()) + sum(
            ns for charge, ns in self._ns.items() if charge.row == POOL_WORK
        )
        samples, moved_ns, moved_samples = self._samples[POOL_WORK], 0, 0
        for pool, work_ns in work.items():
            users_ns = sum(self._parallel[pool].values())
            for charge, ns in self._parallel[pool].items():
                part_ns = -(-work_ns * ns // users_ns)
                if part_ns:
                    work_ns, users_ns, moved_ns = work_ns - part_ns, users_ns - ns, moved_ns + part_ns
                    part_samples = samples * moved_ns // all_work_ns - moved_samples
                    moved_samples += part_samples
                    self._ns[charge] += part_ns
                    self._samples[charge.row] += part_samples
        self._samples[POOL_WORK] -= moved_samples
