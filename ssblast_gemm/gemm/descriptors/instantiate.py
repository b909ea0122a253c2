"""The few lines of C++ that make one kernel out of a header's template."""

from __future__ import annotations

from ssblast_gemm.gemm.descriptors.params import Params
from ssblast_gemm.runtime import KernelSource, entry_point

#: Members of a kernel's Config struct. A string names an Element.
Constants = dict[str, int | bool | str]

_ELEMENT_PAIRS = {
    "f16x2": ("f16", "f16"),
    "e4m3xe5m2": ("e4m3", "e5m2"),
    "e5m2xe4m3": ("e5m2", "e4m3"),
    "nvfp4": ("e2m1", "e2m1"),
    "mxfp8": ("e4m3", "e4m3"),
    "mxfp4": ("e2m1", "e2m1"),
}


def elements_of(dtype: str) -> tuple[str, str]:
    """The element types of A and B."""
    return _ELEMENT_PAIRS.get(dtype, (dtype, dtype))


def element_constants(dtype: str, out: str, scales_along_k: bool) -> Constants:
    a, b = elements_of(dtype)
    return {"kA": a, "kB": b, "kOut": out, "kScalesAlongK": scales_along_k}


def _declaration(name: str, value: int | bool | str) -> str:
    if isinstance(value, str):
        return f"gemm::Element {name} = gemm::Element::{value}"
    if isinstance(value, bool):
        return f"bool {name} = {str(value).lower()}"
    return f"int {name} = {value}"


def instantiate(name: str, function: str, threads: int, constants: Constants) -> KernelSource:
    """A kernel that runs ``gemm::<function><Config>``, from the header of that name."""
    header = f"gemm/kernels/{function}.cuh"
    plain = entry_point(name, header, f"gemm::{function}<Config>", Params, f"{threads}, 1")
    include, kernel = plain.text.split("\n\n", 1)
    members = "".join(f"  static constexpr {_declaration(*item)};\n" for item in constants.items())
    return KernelSource(name, f"{include}\n\nstruct Config {{\n{members}}};\n\n{kernel}")
