import json

import pytest
import torch

from benchmarks import solve, solve_report
from benchmarks.accuracy import errors
from benchmarks.families import FAMILIES, make
from benchmarks.solve_cases import CASES, PEERS


@pytest.mark.parametrize("family", FAMILIES)
def test_families_are_seeded_and_solvable(family):
    a = make(family, 40, seed=1)
    assert torch.equal(a, make(family, 40, seed=1))
    b = torch.ones(40, dtype=a.dtype)
    assert errors(a, torch.linalg.solve(a, b), b)["meets_contract"]


def test_the_condition_is_the_one_named():
    assert torch.linalg.cond(make("cond1e6", 50)).item() == pytest.approx(1e6)


@pytest.mark.parametrize("fault", [1e-12, float("nan")])
def test_the_check_catches_one_bad_entry_of_one_column(fault):
    a, x = make("gaussian", 300), make("uniform", 300)[:, :3]
    b = a @ x
    assert errors(a, x, b)["meets_contract"]
    x[-1, 1] += fault
    assert not errors(a, x, b)["meets_contract"]


def run(stem, options):
    assert solve.main([*options.split(), "--repeats", "1", "--output", str(stem)]) == 0
    return json.loads(stem.with_suffix(".json").read_text())["cells"]


def test_every_case_runs_and_redraws_from_its_json(tmp_path, device):
    cases = " ".join(CASES)
    cells = run(tmp_path / "run", f"--cases {cases} --sizes 64 --families kernel --device {device}")
    assert [cell["case"] for cell in cells] == list(CASES)
    for cell in cells:
        assert next(iter(cell["results"].values()))["phases"]
        assert all(result["seconds"] > 0 for result in cell["results"].values())

    solve_report.main([str(tmp_path / "run.json")] * 2 + ["--output", str(tmp_path / "again")])
    assert (tmp_path / "again.md").read_bytes() == (tmp_path / "run.md").read_bytes()
    assert (tmp_path / "again.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["--cases families --families dominant", "--cases complex"])
def test_every_peer_solves(tmp_path, case):
    (cell,) = run(tmp_path / "run", f"{case} --sizes 512 --no-plot --contenders {' '.join(PEERS)}")
    for name, result in cell["results"].items():
        assert result.get("backward_error", 1) < 1e-14, (name, result)


def test_first_calls_are_timed_in_a_new_process(tmp_path):
    (cell,) = run(tmp_path / "run", "--cases startup --families bem --sizes 64 --device cpu")
    assert [record["n"] for record in cell["startup"]] == [64, 64, 65, 67, 71, 97, 129]
    assert [record["situation"] for record in cell["startup"][:2]] == [
        "empty kernel cache",
        "new size",
    ]


def test_the_table_marks_misses_fallbacks_and_escalations():
    good = {"meets_contract": True, "backward_error": 1e-17, "componentwise_error": 1e-16}
    results = {
        "auto": good | {"seconds": 0.1, "precision": "fp16", "iterations": 3, "phases": {}},
        "fp8": good | {"seconds": 0.2, "precision": "fp16"},
        "torch": good | {"seconds": 0.4},
        "irs-f16": {"seconds": 0.3, "meets_contract": False, "fell_back": True},
        "cupy": {"error": "MemoryError: full"},
    }
    cell = {"case": "families", "family": "bem", "n": 4096, "hardware": "", "software": ""}
    row = "| 100 | 200 → fp16 | 400 | 300†‡ | MemoryError | 4.00 | 3.00 (irs-f16) | 0.50 |"
    assert row in solve_report.markdown([cell | {"results": results}])
