import numpy as np
import pytest
import scipy.io
import scipy.sparse
from numpy.testing import assert_array_equal

from ssblast_gemm.cli.files import FileError, Request, read_operand


def fortran_file(kind, values, sides="", *, indices="122", title="A title"):
    """A 2 by 2 matrix with entries at (1, 1), (2, 1) and (2, 2), in fields that touch."""
    data = ["134", indices, *values.splitlines(), *sides.splitlines()]
    lengths = len(data), 1, 1, len(values.splitlines()), len(sides.splitlines())
    header = [
        title,
        "".join(f"{length:14}" for length in lengths),
        f"{kind:14}{2:14}{2:14}{3:14}{0:14}",
        f"{'(80I1)':16}{'(80I1)':16}{'(1P,3D8.1)':20}{'(2F4.1)':20}",
        *[f"{'FNX':14}{1:14}{0:14}"] * bool(sides),
    ]
    return "\n".join(header + data) + "\n"


REAL = " 4.0D+00-2.0D+00 3.0D+00"


@pytest.mark.parametrize("scale", [1, 1e-200, 1e200, "integers"])
def test_reads_what_scipy_writes(tmp_path, scale):
    a = np.triu(np.random.default_rng(0).standard_normal((30, 30)), -3)
    a = (100 * a).astype(int) if scale == "integers" else scale * a
    scipy.io.hb_write(tmp_path / "A.hb", scipy.sparse.csc_array(a))
    assert_array_equal(read_operand(str(tmp_path / "A.hb"), Request()), a)


@pytest.mark.parametrize(
    ("text", "a"),
    [
        (fortran_file("RUA", REAL), [[4, 0], [-2, 3]]),
        (fortran_file("rsa", REAL, title=""), [[4, -2], [-2, 3]]),
        (fortran_file("PSA", ""), [[1, 1], [1, 1]]),
        (
            fortran_file("CHA", " 4.0D+00 0.0D+00 1.0D+00\n-2.0D+00 3.0D+00 0.0D+00"),
            [[4, 1 + 2j], [1 - 2j, 3]],
        ),
    ],
)
def test_types_and_symmetries(read, text, a):
    assert_array_equal(read(text), a)


def test_the_right_hand_side_is_b(read):
    text = fortran_file("RUA", REAL, "40.010.0\n10.010.0")  # and then the solution
    assert_array_equal(read(text), [[4, 0], [-2, 3]])
    assert_array_equal(read(text, rows=2), [40, 10])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (fortran_file("RSE", REAL), "finite elements"),
        (fortran_file("RUA", REAL).replace(REAL, ""), "announces 3 lines, but 2 follow"),
        (fortran_file("RUA", REAL[:16]), "not the header's 2 columns, 3 entries"),
        (fortran_file("RUA", REAL).replace("134", "143"), "pointers must rise from 1 to 4"),
        (fortran_file("RUA", REAL, indices="132"), r"entry 2: \(3, 1\) is no position"),
        (fortran_file("RUA", REAL.replace("3.0", "3.x")), "line 7, column 3"),
    ],
)
def test_broken_files_name_the_cause(read, text, message):
    with pytest.raises(FileError, match=message):
        read(text)
