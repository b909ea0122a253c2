"""Every call that worked in release 0.1.0 still binds to the same parameters. More may be added."""

import dataclasses
import inspect
import operator

import numpy as np
import pytest

import ssblast_gemm as sg

SIGNATURES = {
    "solve": "A, b, *, precision='auto', assume_a='gen', device=None, tol=None, fallback=True, "
    "return_report=False",
    "factorize": "A, *, precision='auto', assume_a='gen', device=None",
    "Factorization.solve": "self, b, *, trans='N', tol=None, fallback=True, return_report=False",
    "Factorization.as_linear_operator": "self",
    "gemm": "a, b, sfa=None, sfb=None, out=None, atype=None, btype=None, *, alpha=1, beta=0, "
    "scale_a=None, scale_b=None, out_dtype=None",
    "emit_kernel": "a=None, b=None, sfa=None, sfb=None, file=None, atype=None, btype=None, m=None, "
    "n=None, k=None, sftype=None, *, arch=None",
    "run_kernel": "file, a, b, sfa=None, sfb=None, out=None",
    "dtype_name": "a=None, b=None, sfa=None, atype=None, btype=None, sftype=None",
    "prebuild": "impls=('mm', 'smm'), *, progress=False",
    "quantize": "x, name",
    "dequantize": "packed, scales, name",
    "to_blocked": "scales",
    "pack": "x, elem",
    "unpack": "packed, elem, k",
}
VALUES = {
    "CUPY_AVAILABLE": bool,
    "TRITON_AVAILABLE": bool,
    "DTYPES": dict,
    "__version__": str,
    "ConvergenceError": type,
    "Factorization": type,
    "SolveReport": type,
}
REPORT_FIELDS = (
    "precision device iterations backward_error history rcond attempts kernels reason seconds"
)
FORMATS = "bf16 f16 tf32 s8 u8 e4m3 e5m2 e3m2 e2m3 e2m1 e4m3xe5m2 nvfp4 mxfp8 mxfp4"


def test_every_released_name_is_exported():
    assert {name.partition(".")[0] for name in (*SIGNATURES, *VALUES)} <= set(sg.__all__)
    assert all(isinstance(getattr(sg, name), kind) for name, kind in VALUES.items())


@pytest.mark.parametrize("name", SIGNATURES)
def test_parameters_keep_their_names_places_and_defaults(name):
    released = inspect.signature(eval(f"lambda {SIGNATURES[name]}: None")).parameters
    today = inspect.signature(operator.attrgetter(name)(sg)).parameters
    for place, old in enumerate(released.values()):
        new = today[old.name]
        if old.kind is old.POSITIONAL_OR_KEYWORD:
            assert new.kind is old.kind and list(today).index(old.name) == place
        assert new.kind is not new.POSITIONAL_ONLY
        assert old.default is old.empty or new.default == old.default
    assert all(new.default is not new.empty for key, new in today.items() if key not in released)


def test_a_report_keeps_its_fields_and_stays_frozen():
    _, report = sg.solve(np.eye(2), np.ones(2), return_report=True)
    assert set(REPORT_FIELDS.split()) <= {field.name for field in dataclasses.fields(report)}
    precision, method, outcome = report.attempts[-1]
    assert (report.precision, type(method), type(outcome)) == (precision, str, str)
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.rcond = 0


def test_the_classes_keep_their_places():
    assert issubclass(sg.ConvergenceError, np.linalg.LinAlgError)
    assert isinstance(sg.factorize(np.eye(2)), sg.Factorization)


def test_dtypes_keeps_its_keys_in_order_and_their_fields():
    assert list(sg.DTYPES) == FORMATS.split()
    for fmt in sg.DTYPES.values():
        assert all(hasattr(fmt, field) for field in ("impl", "a", "b", "bits", "out", "sf"))
