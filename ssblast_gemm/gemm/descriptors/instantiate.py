"""Writes the few lines of C++ that make one kernel out of a header's template."""

from __future__ import annotations

from ssblast_gemm.gemm.descriptors.operands import elements_of
from ssblast_gemm.gemm.descriptors.params import Params
from ssblast_gemm.gemm.descriptors.records import Types
from ssblast_gemm.runtime import KernelSource, entry_point

#: Members of a kernel's Config struct. A string names an Element.
Constants = dict[str, int | bool | str]


def element_constants(types: Types) -> Constants:
    """Gives the members of Config that every kernel has."""
    a, b = elements_of(types.dtype)
    return {"kA": a, "kB": b, "kOut": types.out, "kScalesAlongK": types.scales_along_k}


def _declaration(name: str, value: int | bool | str) -> str:
    if isinstance(value, str):
        return f"gemm::Element {name} = gemm::Element::{value}"
    if isinstance(value, bool):
        return f"bool {name} = {str(value).lower()}"
    return f"int {name} = {value}"


def instantiate(name: str, function: str, threads: int, constants: Constants) -> KernelSource:
    """Writes a kernel that runs ``gemm::<function><Config>``, from the header of that name."""
    header = f"gemm/kernels/{function}.cuh"
    plain = entry_point(name, header, f"gemm::{function}<Config>", Params, f"{threads}, 1")
    include, kernel = plain.text.split("\n\n", 1)
    members = "".join(f"  static constexpr {_declaration(*item)};\n" for item in constants.items())
    return KernelSource(name, f"{include}\n\nstruct Config {{\n{members}}};\n\n{kernel}")
