import errno
import os

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ssblast_gemm.cli.files import (
    FileError,
    Request,
    atomic_output,
    check_destination,
    read_operand,
    writer_for,
)

AWKWARD = np.array([0.1, -1 / 3, 5e-324, 1.7976931348623157e308, 1 + 2**-52, 2.0])
SUFFIXES = [".npy", ".npz", ".mat", ".mtx", ".mtx.gz", ".csv", ".CSV", ".tsv", ".txt", ".txt.gz"]
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX links and modes")


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    "x",
    [AWKWARD, AWKWARD.reshape(3, 2), AWKWARD - 1j * AWKWARD[::-1], np.array([[1.0, 2], [2, 1]])],
    ids=["vector", "columns", "complex", "symmetric"],
)
def test_every_bit_reads_back(tmp_path, suffix, x):
    path = tmp_path / f"x{suffix}"
    with atomic_output(path) as stream:
        writer_for(path)(stream, x)
    assert_array_equal(read_operand(str(path), Request(rows=len(x))), x, strict=True)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("failure", "raised"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "disk full"), FileError)],
)
def test_a_failed_write_leaves_the_old_file(tmp_path, failure, raised):
    path = tmp_path / "x.csv"
    path.write_text("old")
    with pytest.raises(raised), atomic_output(path) as stream:
        stream.write(b"half")
        stream.flush()
        raise failure
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


@posix_only
def test_a_link_and_its_targets_mode_survive(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.write_text("old")
    target.chmod(0o640)
    link.symlink_to(target)
    with atomic_output(link) as stream:
        stream.write(b"new")
    assert link.is_symlink()
    assert (target.read_text(), target.stat().st_mode & 0o777) == ("new", 0o640)


@posix_only
def test_an_input_is_protected_under_another_name(tmp_path):
    source, link = tmp_path / "A.npy", tmp_path / "x.npy"
    source.touch()
    link.symlink_to(source)
    with pytest.raises(FileError, match="also an input"):
        check_destination(link, [source])


def test_unusable_destinations(tmp_path):
    with pytest.raises(FileError, match="does not exist"):
        check_destination(tmp_path / "missing" / "x.npy")
    with pytest.raises(FileError, match="not a regular file"):
        check_destination(tmp_path)
    with pytest.raises(FileError, match=r"must end in one of \.npy"):
        writer_for(tmp_path / "x.xlsx")
