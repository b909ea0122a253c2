"""Writes the few lines of C++ that make one kernel out of a header's template."""

from __future__ import annotations

from ssblast_gemm.gemm.descriptors.operands import (
    DIGIT_TYPES,
    elements_of,
    sides_of,
    stage_planes,
    values_per_microscale,
)
from ssblast_gemm.gemm.descriptors.params import Params
from ssblast_gemm.gemm.descriptors.records import Types
from ssblast_gemm.runtime import KernelSource, entry_point

#: Members of a kernel's Config struct. A string names an enumerator, with its type.
Constants = dict[str, int | bool | str]


def type_constants(types: Types) -> Constants:
    """Gives the members of Config that every kernel has, but for its tile and shared bytes."""
    dtype, out, scales_along_k, features = types
    a, b = elements_of(dtype)
    return {
        "kA": f"Element::{a}",
        "kB": f"Element::{b}",
        "kOut": f"Element::{out}",
        "kPlanes": stage_planes(dtype),
        "kDigits": dtype in DIGIT_TYPES,
        "kValuesPerMicroscale": values_per_microscale(sides_of(dtype)[1]),
        "kScalesAlongK": scales_along_k,
        "kBias": f"Element::{features.bias or 'none'}",
        "kActivation": f"Activation::{features.activation or 'none'}",
        "kStacking": f"Stacking::{features.stacking or 'none'}",
        "kTransposedA": features.a_transposed,
        "kTransposedB": features.b_transposed,
    }


def _declaration(name: str, value: int | bool | str) -> str:
    if isinstance(value, str):
        return f"auto {name} = gemm::{value}"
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
