"""Pins the command line of version 0.1.0. More may be added; nothing here may change."""

import json

import numpy as np
import pytest

from ssblast_gemm.cli.app import build_parser

PRECISIONS = ["auto", "nvfp4", "mxfp8", "fp8", "fp16", "fp16x2", "fp32", "fp64", "e4m3", "f16"]
FORMATS = [
    *("bf16", "f16", "tf32", "s8", "u8", "e4m3", "e5m2", "e3m2", "e2m3", "e2m1"),
    *("e4m3xe5m2", "nvfp4", "mxfp8", "mxfp4"),
]
SHAPE = "--shape 1 2 3"
PRODUCTS = {"dtype": [*FORMATS, "all"], "shape": [[1, 2, 3], [1, 2, 3]]}
SOLVE_DEFAULTS = dict.fromkeys(["b", "output", "plot", "device", "tol", "decimal", "b_index"])
RELEASED = {
    "info": {},
    "prebuild": {},
    "selftest": {"device": None},
    "selftest --device cpu": {"device": "cpu"},
    "demo": {"size": None, "precision": "auto", "device": None},
    "demo --size 9 --device CPU": {"size": 9, "device": "cpu"},
    "solve A": SOLVE_DEFAULTS | {"A": "A", "json": False, "precision": "auto", "assume_a": "gen"},
    "solve A b --json --device cpu": {"b": "b", "json": True, "device": "cpu"},
    "solve A -o x.npy --plot h.png --tol 1e-6": {"output": "x.npy", "plot": "h.png", "tol": 1e-6},
    "solve A --output x.npy --assume-a gen": {"output": "x.npy", "assume_a": "gen"},
    "solve A --assume-a pos --decimal point": {"assume_a": "pos", "decimal": "point"},
    "solve A --decimal comma --b-index": {"decimal": "comma", "b_index": True},
    "solve A --no-b-index": {"b_index": False},
    "tune": {"dtype": None, "shape": None},
    "bench": {"dtype": None, "shape": None},
    f"tune --dtype {' '.join(FORMATS)} all {SHAPE} {SHAPE}": PRODUCTS,
    f"bench --dtype {' '.join(FORMATS)} all {SHAPE} {SHAPE}": PRODUCTS,
    f"emit --dtype BF16 {SHAPE}": {"dtype": "bf16", "file": None, "arch": None},
    f"emit --dtype f16 {SHAPE} --file k --arch sm_90a": {"file": "k", "arch": "sm_90a"},
    "run": {"file": None, "dtype": None, "shape": None},
    "run k.cu": {"file": "k.cu"},
    **{
        f"{command} --precision {name}": {"precision": name}
        for command in ("demo", "solve A")
        for name in PRECISIONS
    },
    **{
        f"{command} --dtype {name} {SHAPE}": {"dtype": name, "shape": [1, 2, 3]}
        for command in ("emit", "run")
        for name in FORMATS
    },
}
DOCUMENT = {"version": int, "shape": list, "report": dict, "notes": list, "warnings": list}
REPORT = {
    **dict.fromkeys(["precision", "device", "reason"], str),
    **dict.fromkeys(["backward_error", "rcond"], float),
    **dict.fromkeys(["history", "attempts", "kernels"], list),
    "iterations": int,
    "seconds": dict,
}
ATTEMPT = dict.fromkeys(["precision", "method", "outcome"], str)


@pytest.mark.parametrize("command", RELEASED)
def test_flags_and_defaults(command):
    parsed = vars(build_parser().parse_args(command.split()))
    parsed = json.loads(json.dumps(parsed, default=str))
    assert {name: parsed[name] for name in RELEASED[command]} == RELEASED[command]


@pytest.mark.parametrize(
    ("options", "result"),
    [("", {"x": list}), ("z.npy", {"x": dict}), ("-o x.npy", {"output": str})],
)
def test_json_version_1(cli, options, result):
    np.save("A.npy", [[4, 1], [2, 3]])
    np.save("z.npy", [6j, 8j])
    document = json.loads(cli.succeeds(f"solve A.npy {options} --json")[0])
    assert document["version"] == 1
    assert document.keys() & {"x", "output"} == result.keys()
    report = document["report"]
    for found, types in [
        (document, DOCUMENT | result),
        (report, REPORT),
        (report["attempts"][0], ATTEMPT),
    ]:
        assert {key: type(found[key]) for key in types} == types
