"""The command line under torchrun, and the example."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest

from examples import capacitance
from ssblast_gemm.cli.files import FileError, Request, read_operand
from tests.support.ranks import PATIENCE, loopback_environment
from tests.support.systems import assert_contract, make, normal


def torchrun(folder, command):
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    launcher = f"-m torch.distributed.run --master-addr 127.0.0.1 --master-port {port}"
    return subprocess.run(
        [sys.executable, *f"{launcher} --nproc-per-node 2 -m ssblast_gemm {command}".split()],
        cwd=folder,
        env=os.environ | loopback_environment() | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        timeout=2 * PATIENCE,
    )


def test_one_rank_writes_and_prints(tmp_path, device):
    a, b = make("gaussian", 301), normal(301, 2)
    np.save(tmp_path / "A.npy", a)
    np.save(tmp_path / "b.npy", b)
    run = torchrun(tmp_path, f"solve A.npy b.npy -o x.npy --json --device {device}")
    assert run.returncode == 0, run.stderr
    report = json.loads(run.stdout)["report"]
    assert "on 2 rank(s)" in report["reason"] and report["device"].startswith(device)
    assert_contract(a, np.load(tmp_path / "x.npy"), b)


def test_a_fault_in_one_ranks_rows_ends_all(tmp_path):
    np.save(tmp_path / "A.npy", np.diag([1, 1, 1, np.nan]))
    run = torchrun(tmp_path, "solve A.npy -o x.npy --device cpu")
    assert run.returncode != 0 and not (tmp_path / "x.npy").exists()
    assert "error: rank 1: A.npy: A has NaN at row 4, column 4" in run.stderr


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_rank_maps_only_its_rows(tmp_path, order):
    a, path = np.array(make("gaussian", 7), order=order), tmp_path / "A.npy"
    a[0, 0] = np.nan  # which would be refused if it were read
    np.save(path, a)
    request = Request(part=(1, 3))
    rows = read_operand(str(path), request)
    assert isinstance(rows, np.memmap) and np.array_equal(rows, a[2:4]) and not request.notes
    del rows
    for content, fault in (
        (path.read_bytes()[:-1], "truncated"),
        (path.read_bytes() + b"0", "more"),
    ):
        path.write_bytes(content)
        with pytest.raises(FileError, match=fault):
            read_operand(str(path), request)


def test_other_formats_are_read_whole_with_a_note(tmp_path):
    (tmp_path / "A.csv").write_text("4,1\n2,3\n")
    request = Request(part=(1, 2))
    assert read_operand(str(tmp_path / "A.csv"), request).tolist() == [[2, 3]]
    assert "every rank has read all of it" in request.notes[0]


def run_example(group, n):
    return capacitance.main(n, "cpu", group)


def test_the_example_converges_to_the_capacitance(ranks):
    coarse, fine = (ranks.run(3, run_example, n) for n in (100, 900))
    assert fine < min(1e-3, coarse / 3)
