import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opprofd.analysis.classify.frameworks import label_file, label_symbol
from opprofd.analysis.classify.frameworks.torch import operator_name

NUMPY = "_multiarray_umath.cpython-311-x86_64-linux-gnu.so"
NAMES = [
    ("_ZN2at4_ops11add__Tensor4callERNS_6TensorERKS2_RKN3c106ScalarE.cold", "aten::add_"),
    ("_ZN2at4_ops15sum_dim_IntList10redispatchEN3c1014DispatchKeySetE", "aten::sum"),
    ("_ZN2at4_ops15select_backward4callERKNS_6TensorE", "aten::select_backward"),
    ("_ZN2at4_ops24not_invented_yet__Tensor4callERNS_6TensorE", "aten::not_invented_yet_"),
    ("_ZN2at4_ops2mm6schemaE", None),
    ("_ZN5torch8autograd9generated14AddmmBackward05applyEOSt6vector", "AddmmBackward0"),
    ("_ZN5torch8autograd9generated14AddmmBackward0D0Ev", None),
    ("_ZN4c10d3ops12_GLOBAL__N_114allreduce_CUDAEN3c108ArrayRef", "c10d::allreduce_"),
    ("_ZN6paddle12experimental5adam_ERNS_6TensorE", "adam_"),
    ("_ZN6paddle12experimental6detail12ArgsIteratorINS1_", None),
    ("_Z16nll_loss_ad_funcRKN6paddle6TensorE", "nll_loss"),
    ("_ZN19Conv2dGradNodeFinalclERN6paddle12small_vectorI", "conv2d_grad"),
    ("_ZN14MatmulGradNodeD0Ev", None),
    ("_ZN3phi15AdamDenseKernelIfNS_10CPUContextEEEv", "adam_"),
    ("_ZN3phi10KernelImplIPFvRKNS_10CPUContextEEXadL_ZNS_12AddRawKernelIiS1_EEv", "add"),
    ("scipy_cblas_sgemm64_", "cblas_sgemm"),
    ("FLOAT_multiply_indexed_X86_V3", "numpy.multiply"),
    ("DOUBLE_log1p_AVX512_SKX", "numpy.log1p"),
    ("FLOAT_matmul_matrixmatrix.isra.0", "numpy.matmul"),
    ("FLOAT_to_DOUBLE", None),
]


@pytest.mark.parametrize(("symbol", "name"), NAMES)
def test_symbols(symbol, name):
    label = label_symbol(symbol, NUMPY if symbol[0].isupper() else "lib.so")
    assert (label and label.name) == name


def test_every_operator_in_torchs_registry_loses_just_its_overload():
    code = "import json, torch; print(json.dumps(torch._C._dispatch_get_all_op_names()))"
    registry = json.loads(
        subprocess.run([sys.executable, "-c", code], check=True, capture_output=True).stdout
    )
    names = [name.removeprefix("aten::") for name in registry if name.startswith("aten::")]
    assert len(names) > 2000
    wrong = [name for name in names if operator_name(name.replace(".", "_")) != name.partition(".")[0]]
    assert not wrong, "run `python -m tests.tools.torch_overloads`"


def test_files():
    assert label_file("/lib/libc.so.6") is None
    assert label_file("/x/libcudnn.so.9").name == "(in libcudnn)"
    assert label_file("/x/libjpeg-8a13c6e0.so.62").name == "(in libjpeg)"
    assert label_file("/x/libgomp-a34b3233.so.1").name == "(OpenMP spin)"


@given(st.sampled_from(NAMES), st.integers(0, 70), st.text(), st.sampled_from([NUMPY, "libjax_common.so"]))
def test_a_damaged_symbol_has_a_name_or_none(known, length, noise, file_name):
    for label in label_symbol(known[0][:length] + noise, file_name), label_file(noise):
        assert label is None or label.name
