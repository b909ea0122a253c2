import os
from contextlib import contextmanager

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ssblast_gemm.cli.files import (
    FileError,
    Request,
    check_destination,
    encoder_for,
    read_operand,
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
    path.write_bytes(encoder_for(path)(x))
    assert_array_equal(read_operand(str(path), Request(rows=len(x))), x, strict=True)


@contextmanager
def files_limited_to(size):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    ("options", "size"),
    [
        *((f"-o old{suffix}", 1024) for suffix in SUFFIXES),
        ("-o old.npy --plot old.png", 4096),  # x alone would fit
    ],
)
def test_a_write_that_is_cut_short_leaves_the_old_files(cli, folder, options, size):
    np.save("A.npy", np.eye(300))
    np.save("b.npy", np.random.default_rng(0).standard_normal(300))
    cli.succeeds(f"solve A.npy {options}")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with files_limited_to(size):
        line = cli.fails(f"solve A.npy b.npy {options}")
    assert line.endswith(f"{options.split()[-1]}: File too large")
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@posix_only
def test_a_link_and_its_targets_mode_survive(cli, folder):
    np.save("A.npy", [[2]])
    target, link = folder / "target", folder / "link.csv"
    target.write_text("old")
    target.chmod(0o640)
    link.symlink_to(target)
    cli.succeeds("solve A.npy -o link.csv")
    assert link.is_symlink()
    assert (target.read_text(), target.stat().st_mode & 0o777) == ("1.0\n", 0o640)


@posix_only
@pytest.mark.parametrize("options", ["-o one.npy", "--plot two.png", "-o one.npy/x.npy"])
def test_a_loop_of_links(cli, folder, options):
    (folder / "one.npy").symlink_to("two.png")
    (folder / "two.png").symlink_to("one.npy")
    assert "links form a loop" in cli.fails(f"solve A.npy {options}")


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
        encoder_for(tmp_path / "x.xlsx")
