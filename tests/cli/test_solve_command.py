import json
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import scipy.io
import scipy.linalg
import torch
from numpy.testing import assert_allclose

import ssblast_gemm as sg
from ssblast_gemm.cli import solve as solve_command

M = np.array([[4.0, 1], [2, 3]])
V = np.array([6.0, 8])


@pytest.fixture(autouse=True)
def system(folder):
    np.save("A.npy", M)
    np.savetxt("b.csv", V)


def test_prints_the_report_and_x(cli):
    out, err = cli.succeeds("solve A.npy b.csv")
    assert "backward error" in out.lower()
    assert_allclose([float(line) for line in out.split("x =\n")[1].split()], [1, 2], rtol=1e-15)
    assert err == ""


def test_without_b_it_uses_the_row_sums_and_says_so(cli):
    out, err = cli.succeeds("solve A.npy --json")
    assert_allclose(json.loads(out)["x"], [1, 1], rtol=1e-15)
    assert "b = A*1" in err
    assert "b = A*1" in json.loads(out)["notes"][0]


OCTAVE_SYSTEM = (
    "# name: A\n# type: matrix\n# rows: 2\n# columns: 2\n 4 1\n 2 3\n\n\n"
    "# name: b\n# type: double_range\n# base, limit, increment\n6 8 2\n"
)


@pytest.mark.parametrize("source", ["Ab.npz", "Kb.npz:K", "Ab.mat", "Ab.txt"])
def test_without_b_it_uses_the_one_stored_beside_a(cli, folder, source):
    np.savez("Ab.npz", A=M, b=V, B=2 * V)
    np.savez("Kb.npz", K=M, A=2 * M, b=V)
    scipy.io.savemat("Ab.mat", {"Problem": {"A": M, "b": V}, "b": 2 * V})
    (folder / "Ab.txt").write_text(OCTAVE_SYSTEM)
    out, err = cli.succeeds(f"solve {source}")
    assert_allclose([float(line) for line in out.split("x =\n")[1].split()], [1, 2], rtol=1e-15)
    assert "b is used" in err
    assert "|x - 1|" not in out


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_and_b_from_one_pipe(cli, folder):
    os.mkfifo("pipe")
    threading.Thread(target=(folder / "pipe").write_text, args=[OCTAVE_SYSTEM], daemon=True).start()
    assert_allclose(json.loads(cli.succeeds("solve pipe --json")[0])["x"], [1, 2], rtol=1e-15)


def test_a_stored_b_must_fit_and_is_never_a_itself(cli):
    np.savez("long.npz", A=M, b=np.ones(3))
    assert "long.npz: b must have 2 rows" in cli.fails("solve long.npz")
    np.savez("only.npz", b=M)
    assert "b = A*1" in cli.succeeds("solve only.npz")[1]


@pytest.mark.parametrize("name", ["A.npz", "A.npy"])
def test_a_taken_as_b_is_noted(cli, name):
    np.savez("A.npz", A=M)
    assert f"note: {name}: b is the same array as A" in cli.succeeds(f"solve {name} {name}")[1]


@pytest.mark.parametrize(
    "allocate",
    [lambda size: np.empty(size, np.uint8), lambda size: torch.empty(size // 4), bytearray],
    ids=["NumPy", "torch", "Python"],
)
def test_the_host_out_of_memory_is_one_line(cli, monkeypatch, allocate):
    monkeypatch.setattr(solve_command, "solve", lambda *_, **__: allocate(2**60))
    assert "error: out of memory" in cli.fails("solve A.npy")


def test_a_long_x_is_cut_short(cli):
    np.save("I.npy", np.eye(50))
    out, _ = cli.succeeds("solve I.npy")
    assert out.count("  1.0\n") == 10
    assert "-o FILE writes all of it" in out


def test_options_reach_the_solver(cli):
    rng = np.random.default_rng(0)
    a, x = rng.standard_normal((300, 300)), rng.standard_normal((300, 2))
    a = a @ a.T / 300 + np.eye(300)
    scipy.io.savemat("system.mat", {"K": a, "f": a @ x})
    command = "solve system.mat:K system.mat:f --json --precision FP16 --assume-a pos --device cpu"
    document = json.loads(cli.succeeds(f"{command} -o x.csv")[0])
    assert_allclose(np.loadtxt("x.csv", delimiter=","), x, atol=1e-13)
    assert (document["version"], document["shape"], document["output"]) == (1, [300, 2], "x.csv")
    assert "x" not in document
    report = document["report"]
    assert (report["precision"], report["device"]) == ("fp16", "cpu")
    assert "Cholesky" in report["attempts"][-1]["method"]

    loose = json.loads(cli.succeeds(f"{command} --tol 1e-6")[0])["report"]
    assert report["backward_error"] < loose["backward_error"] <= 1e-6


def test_complex_x_in_json(cli):
    np.save("z.npy", 1j * V)
    x = json.loads(cli.succeeds("solve A.npy z.npy --json")[0])["x"]
    assert_allclose([x["real"], x["imag"]], [[0, 0], [1, 2]], atol=1e-15)


def test_options_settle_an_ambiguous_b(cli, folder):
    (folder / "b.txt").write_text("1,6\n2,8\n")
    assert "--decimal" in cli.fails("solve A.npy b.txt")
    assert "--b-index" in cli.fails("solve A.npy b.txt --decimal point")
    out, _ = cli.succeeds("solve A.npy b.txt --decimal point --b-index --json")
    assert_allclose(json.loads(out)["x"], [1, 2], rtol=1e-15)


def test_a_warning_is_one_line_and_is_in_the_json(cli):
    np.save("H.npy", scipy.linalg.hilbert(14))
    np.save("ones.npy", np.ones(14))
    out, err = cli.succeeds("solve H.npy ones.npy --json")
    cautions = json.loads(out, parse_constant=pytest.fail)["warnings"]
    assert cautions
    assert err.splitlines() == [f"ssblast-gemm: warning: {caution}" for caution in cautions]


@pytest.mark.parametrize(("name", "start"), [("h.png", b"\x89PNG"), ("h.SVG", b"<?xml")])
def test_plot(cli, folder, name, start):
    cli.succeeds(f"solve A.npy b.csv --precision fp16 --plot {name}")
    assert (folder / name).read_bytes().startswith(start)


def test_plot_without_matplotlib_says_so_before_solving(cli, folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install matplotlib" in cli.fails("solve A.npy --plot h.png -o x.npy")
    assert not (folder / "x.npy").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required: A"),
        ("missing.npy", "missing.npy: No such file"),
        ("b.csv", "must be square"),
        ("singular.npy -o old.csv", "singular"),
        ("huge.npy", "overflows"),
        ("A.npy --assume-a pos", "Hermitian"),
        ("A.npy --precision fp4", "invalid choice"),
        ("A.npy --prec fp16", "unrecognized"),
        ("A.npy --device tpu", "not cpu, cuda or"),
        ("A.npy --device cuda:99", "there is no cuda:99"),
        ("A.npy --tol -1", "tol"),
        ("A.npy --tol nan", "tol"),
        ("A.npy b.csv -o b.csv", "also an input"),
        ("A.npy -o x.xlsx", "must end in"),
        ("A.npy -o missing/x.npy", "does not exist"),
        ("A.npy -o old.csv --plot h.bmp", "must end in"),
    ],
)
def test_bad_input_is_one_line_and_changes_nothing(cli, folder, arguments, message):
    np.save("singular.npy", [[1, 2], [2, 4]])
    np.save("huge.npy", [[1e308, 1e308], [0, 1]])
    (folder / "old.csv").write_text("7")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert message in cli.fails(f"solve {arguments}")
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_as_a_module_in_an_ascii_terminal():
    scipy.io.savemat("A.mat", {"A": M})
    settings = {"PYTHONPATH": os.path.dirname(sg.__path__[0]), "PYTHONIOENCODING": "ascii"}
    command = [sys.executable, "-m", "ssblast_gemm", "solve", "A.mat", "b.csv", "-o", "x.npy"]
    subprocess.run(command, env=os.environ | settings, check=True)
    assert_allclose(np.load("x.npy"), [1, 2], rtol=1e-15)
