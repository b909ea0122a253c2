import subprocess
import sys

import numpy as np
import pytest
import torch

from ssblast_gemm.gemm import DTYPES, dtype_name

F8, F4 = torch.float8_e4m3fn, torch.float4_e2m1fn_x2
E5M2, E8M0 = torch.float8_e5m2, torch.float8_e8m0fnu


def empty(dtype):
    return torch.empty(2, 32, dtype=dtype, device="meta")


def test_the_table_is_the_documented_one():
    found = {name: (e.impl, e.a, e.b, e.bits, e.out, e.sf) for name, e in DTYPES.items()}
    f32, u8 = torch.float32, torch.uint8
    assert found == {
        "bf16": ("mm", torch.bfloat16, torch.bfloat16, 16, f32, None),
        "f16": ("mm", torch.float16, torch.float16, 16, f32, None),
        "tf32": ("mm", f32, f32, 32, f32, None),
        "s8": ("mm", torch.int8, torch.int8, 8, torch.int32, None),
        "u8": ("mm", u8, u8, 8, torch.int32, None),
        "e4m3": ("mm", F8, F8, 8, f32, None),
        "e5m2": ("mm", E5M2, E5M2, 8, f32, None),
        "e3m2": ("mm", u8, u8, 6, f32, None),
        "e2m3": ("mm", u8, u8, 6, f32, None),
        "e2m1": ("mm", u8, u8, 4, f32, None),
        "e4m3xe5m2": ("mm", F8, E5M2, 8, f32, None),
        "nvfp4": ("smm", F4, F4, 4, torch.bfloat16, F8),
        "mxfp8": ("smm", F8, F8, 8, torch.bfloat16, E8M0),
        "mxfp4": ("smm", F4, F4, 4, torch.bfloat16, E8M0),
    }


@pytest.mark.parametrize("name", DTYPES)
def test_operands_and_element_names_both_name_the_format(name):
    fmt = DTYPES[name]
    scales = None if fmt.sf is None else empty(fmt.sf)
    atype = name if fmt.a == torch.uint8 else None
    assert dtype_name(empty(fmt.a), empty(fmt.b), scales, atype) == name
    elements = {"atype": fmt.a_element, "btype": fmt.b_element, "sftype": fmt.scale_element}
    assert dtype_name(**elements) == name
    assert dtype_name(atype=name) == name


def test_numpy_arrays_name_a_format():
    assert dtype_name(np.zeros((1, 1), np.float16), np.zeros((1, 1), ">f2")) == "f16"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "pass operands, or atype="),
        ({"a": empty(torch.uint8), "b": empty(torch.uint8)}, "atype='u8'"),
        ({"a": empty(torch.float64), "b": empty(torch.float64)}, "float64: expected"),
        ({"a": empty(F4), "b": empty(F4)}, "pass its scales"),
        ({"a": empty(torch.float16), "b": empty(torch.bfloat16)}, "no format 'f16xbf16'"),
        ({"a": empty(F8), "b": empty(F8), "sfa": empty(F8)}, "mxfp8 is"),
        ({"a": empty(F4), "sfa": empty(F8), "atype": "e4m3"}, "does not hold 'e4m3'"),
        ({"atype": "e5m2", "btype": "e4m3"}, "no format 'e5m2xe4m3' .* only gemm"),
        ({"atype": "e4m3", "sftype": "ue4m3"}, "nvfp4 is e2m1 with ue4m3"),
        ({"a": [[1.0]]}, "not list"),
        ({"a": np.array([["text"]])}, "which no format uses"),
    ],
)
def test_what_names_no_format_is_explained(arguments, message):
    with pytest.raises(TypeError, match=message):
        dtype_name(**arguments)


@pytest.mark.parametrize("order", [1, -1], ids=["package first", "module first"])
def test_gemm_is_the_function_in_either_import_order(order):
    imports = ["import ssblast_gemm as sg", "from ssblast_gemm.gemm import gemm, emit_kernel"]
    checks = ["assert sg.gemm is gemm and callable(gemm)", "assert sg.emit_kernel is emit_kernel"]
    subprocess.run([sys.executable, "-c", "\n".join(imports[::order] + checks)], check=True)
