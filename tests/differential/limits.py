"""The differences that are known and remain. The suite shows them and counts them apart."""

_WRAPPER_IN_TRACEBACK = (
    "before Python 3.11, a traceback through a data loader shows the wrapper that times it"
)

KNOWN_LIMITS = {
    "features/has_a_subclass_that_computes_its_sizes": (
        ["calls"],
        "to record shapes, PyTorch's profiler asks such a tensor for its sizes and strides",
    ),
    "features/drops_a_csr_tensor": (
        ["alive at the end", "alive at the end, once collected"],
        "to record shapes, PyTorch's profiler keeps a sparse CSR input's memory until the window ends",
    ),
    "interpreter/recovers_from_endless_recursion": (
        ["files in the traceback"],
        "the call that overflows the stack is the trace function's, so the traceback ends there",
    ),
    "interpreter/logs_the_stack_in_a_dataset": (
        ["stderr"],
        "the stack holds the wrapper that times the loader",
    ),
    "interpreter/raises_in_a_dataset": (["loading raised"], _WRAPPER_IN_TRACEBACK),
    "endings/raises_in_a_loader": (["stderr"], _WRAPPER_IN_TRACEBACK),
}
"""By program: the labels of what may differ, and why. Any other difference in it is a failure."""
