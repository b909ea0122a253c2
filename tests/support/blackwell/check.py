"""The real first-use check, on the model and a small shape: ``python -m ... HOST FAULT ...``."""

import sys
from unittest import mock

from ssblast_gemm.gemm.backend import exact_check
from ssblast_gemm.gemm.backend.first_use import Types
from tests.support.blackwell import modelled_blackwell
from tests.support.blackwell.faults import FAULTS

if __name__ == "__main__":
    host, fault, _, dtype, out, scales_along_k = sys.argv[1:]
    with (
        modelled_blackwell(host, FAULTS[fault][0] if fault else None) as device,
        mock.patch.multiple(exact_check, _M=20, _N=24, _STAGES=0),
    ):
        sys.exit(exact_check.main(device, Types(dtype, out, scales_along_k == "1")))
