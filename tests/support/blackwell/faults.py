"""Faults to plant in the Blackwell kernel, each with what the model must then report.

A trap ends a CUDA context, so on a GPU each runs in its own process, with this module as main.
"""

import sys

from tests.support.blackwell import Fault, launch_of, modelled_blackwell, ragged_k
from tests.support.operands import Product

WRONG = "elements are wrong"
_LOOP, _WRITER = "tcgen05_main_loop.cuh", "tcgen05_writer.cuh"
_DESCRIPTORS = "tcgen05_descriptors.cuh"


def _dropped(header, statement):
    return Fault(header, statement, "")


FAULTS = {
    "wrong_scale_id": (Fault(_LOOP, "scale % 4)", "scale % 4 ^ 2)"), WRONG),
    "illegal_scale_id": (Fault(_LOOP, "scale % 4)", "scale % 4 + 1)"), "illegal scale id"),
    "wrong_scale_column": (Fault(_LOOP, "column(scale / 4, 0)", "column(0, 0)"), WRONG),
    "scales_past_k": (_dropped(_LOOP, "if (k >= remaining) break;"), WRONG),
    "wrong_swizzle": (Fault(_DESCRIPTORS, "8 * 128, 2)", "8 * 128, 4)"), WRONG),
    "hoppers_descriptor": (Fault(_DESCRIPTORS, "kVersion = 1", "kVersion = 0"), "fixed bits"),
    "wrong_type_code": (Fault(_DESCRIPTORS, "? 5 : 1", "? 1 : 5"), "illegal type"),
    "one_ctas_shape": (Fault(_LOOP, "kCtas * kTileM", "kTileM"), "illegal shape"),
    "wrong_quarter": (_dropped(_WRITER, "+ (first_row() << 16)"), "another quarter"),
    "no_wait_for_sums": (
        Fault(_WRITER, "ptx::wait_for_phase(&shared_.summed[accumulator_.stage], ", "void("),
        "not committed",
    ),
    "no_wait_for_writers": (Fault(_LOOP, "if (starts_sum)", "if (false)"), "sums are overwritten"),
    "no_wait_for_loads": (
        Fault(
            _LOOP,
            "ptx::wait_for_phase(&shared_.full[ring_.stage], ring_.phase);\n        fence",
            "fence",
        ),
        "changed while in use",
    ),
    "no_fence_after_wait": (
        _dropped(_WRITER, "fence_after_wait();"),
        "no fence after their commit",
    ),
    "no_fence_after_load": (
        _dropped(_WRITER, "fence_before_signal();"),
        "no fence after their load",
    ),
    "small_allocation": (
        Fault("tcgen05_gemm.cuh", "memory, kTensorColumns", "memory, 256"),
        "unallocated columns",
    ),
}


def outcome(host, name):
    """Runs two tiles of mxfp4 on a pair, which has a single accumulator and uses scale ids."""
    with modelled_blackwell(host, FAULTS[name][0]) as device:
        product = Product(device, "mxfp4", 200, 260, ragged_k("mxfp4", 2))
        product.run(launch_of(product, 256, 2, 1), sm_limit=2)
        wrong = product.wrong_elements()
    return f"{wrong} {WRONG}" if wrong else "exact"


if __name__ == "__main__":
    print(outcome("hopper", sys.argv[1]))
