from hypothesis import given
from hypothesis import strategies as st

from opprofd.analysis.classify.frameworks import label_symbol
from opprofd.analysis.classify.frameworks.runtimes import BINDING, BYTECODE, COLLECTOR
from opprofd.analysis.classify.labels import Label, LabelKind
from opprofd.daemon.sources.native.tally import MOST_ROWS, OperatorTally
from opprofd.daemon.sources.native.unwind.walk import NativeStack
from opprofd.protos.v1.native_pb2 import NativeSamples

MM, LINEAR, TANH = (Label(LabelKind.OPERATOR, name) for name in ("mm", "linear", "tanh"))
OPENMP, BLAS = Label(LabelKind.POOL, "(OpenMP spin)"), Label(LabelKind.POOL, "(BLAS spin)")
GEMM, MKL = Label(LabelKind.ROUTINE, "cblas_sgemm"), Label(LabelKind.LIBRARY, "(in mkl)")


def rows_of(*samples, tally=None):
    tally, table = tally or OperatorTally(), NativeSamples()
    for labels, ns in samples:
        tally.add(NativeStack(tuple(labels), whole=True), False, ns)
    tally.move_to(table)
    return {row.name: (row.samples, row.self_ns, row.total_ns) for row in table.operators}


def test_self_time_goes_to_the_innermost_operator_and_total_time_to_each_once():
    assert rows_of(([GEMM, MM, LINEAR, MM, BYTECODE], 10)) == {"mm": (1, 10, 10), "linear": (0, 0, 10)}


def test_opening_a_profilers_record_is_the_callers_time_as_the_profiler_has_it():
    opening = label_symbol("_ZN3c1010Dispatcher17runRecordFunctionERN2at14RecordFunctionE", "libtorch_cpu.so")
    rows = rows_of(([MKL, opening, MM, LINEAR, BYTECODE], 3), ([opening, LINEAR, BYTECODE], 4))
    assert rows == {"linear": (1, 3, 3), "(python)": (1, 4, 4)}


def test_python_and_collection_inside_an_operator_are_their_own_rows():
    rows = rows_of(([BINDING, BYTECODE, MM], 1), ([COLLECTOR, BINDING, MM], 2), ([MKL, BINDING, BYTECODE], 4))
    assert rows == {"(python)": (1, 1, 1), COLLECTOR.name: (1, 2, 2), "mm": (0, 0, 3), "(in mkl)": (1, 4, 4)}


def test_pool_work_follows_the_parallel_regions_also_into_the_next_window():
    tally, work = OperatorTally(), ([MKL, OPENMP], 40)
    rows = rows_of(
        ([OPENMP, MM], 30), ([MKL, OPENMP, TANH], 10), ([LINEAR], 50), ([OPENMP], 7), work, tally=tally
    )
    assert {name: row[1] for name, row in rows.items()} == {
        "mm": 60,
        "tanh": 20,
        "linear": 50,
        OPENMP.name: 7,
    }
    assert {name: row[1] for name, row in rows_of(work, tally=tally).items()} == {"mm": 30, "tanh": 10}
    assert rows_of(work) == {"(thread pool)": (1, 40, 40)}


def test_rows_over_the_cap_stay_in_other():
    rows = rows_of(*(([Label(LabelKind.OPERATOR, str(number))], 1) for number in range(MOST_ROWS + 20)))
    assert len(rows) == MOST_ROWS + 1 and rows["(other)"] == (20, 20, 20)


LABELS = st.sampled_from([MM, LINEAR, TANH, OPENMP, BLAS, GEMM, MKL, BYTECODE, COLLECTOR])


@given(st.lists(st.tuples(st.lists(LABELS, max_size=3), st.integers(1, 10**7)), max_size=60))
def test_no_time_and_no_sample_is_lost_or_made(samples):
    rows = rows_of(*samples).values()
    assert sum(count for count, _, _ in rows) == len(samples)
    assert sum(self_ns for _, self_ns, _ in rows) == sum(ns for _, ns in samples)
    assert all(self_ns <= total_ns for _, self_ns, total_ns in rows)
