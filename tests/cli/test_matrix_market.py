import gzip
import io

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from numpy.testing import assert_array_equal

from ssblast_gemm.cli.files import FileError, Request

GENERAL = "%%MatrixMarket matrix coordinate real general\n"
SYMMETRIC = GENERAL.replace("general", "symmetric")


@pytest.mark.parametrize("layout", [np.asarray, scipy.sparse.coo_array])
@pytest.mark.parametrize(
    ("field", "symmetry"),
    [
        *((field, "general") for field in ("real", "integer", "complex")),
        *((field, "symmetric") for field in ("real", "complex")),
        ("real", "skew-symmetric"),
        ("complex", "hermitian"),
    ],
)
def test_reads_what_scipy_writes(read, layout, field, symmetry):
    real, imaginary = np.random.default_rng(0).standard_normal((2, 5, 5))
    a = {"real": real, "integer": (9 * real).astype(int), "complex": real + 1j * imaginary}[field]
    a = (
        a
        + {"general": 0, "symmetric": a.T, "skew-symmetric": -a.T, "hermitian": a.conj().T}[
            symmetry
        ]
    )
    file = io.BytesIO()
    scipy.io.mmwrite(file, layout(a), symmetry=symmetry, precision=17)
    assert_array_equal(read(gzip.compress(file.getvalue()), "A.mtx.gz"), a)


@pytest.mark.parametrize(
    "text",
    [
        GENERAL + "2 2 2\n1 1 1.5D+03\n1 2 -2d0\n",
        GENERAL.upper() + "2 2 2\n1 1 1500\n1 2 -2",
        "\ufeff" + GENERAL + "% note\r\n\r\n 2\t2\t2\r\n1 2 -2\r\n\r\n% more\r\n1 1 +1.5E3\r\n",
        GENERAL + "2 2 2\n1.0e0 1.0e0 0.15+004\n1 2 -2\n",
    ],
)
def test_spellings(read, text):
    assert_array_equal(read(text), [[1500, -2], [0, 0]])


def test_a_title_above_the_banner(read):
    assert_array_equal(read(f"My matrix\n{GENERAL}2 2 2\n1 1 4\n2 2 3\n"), [[4, 0], [0, 3]])


@pytest.mark.parametrize("layout", [np.asarray, scipy.sparse.coo_array])
@pytest.mark.parametrize(
    ("a", "symmetry"),
    [
        (np.array([[4, 1], [2, 2**32 - 1]], np.uint32), "general"),
        (np.array([[2 + 4e-18j, 1j], [-1j, 3]]), "hermitian"),
    ],
    ids=["unsigned", "rounding on the diagonal"],
)
def test_scipys_own_extensions(read, layout, a, symmetry):
    file = io.BytesIO()
    scipy.io.mmwrite(file, layout(a), symmetry=symmetry)
    assert_array_equal(read(file.getvalue()), a)


@pytest.mark.parametrize(
    "text",
    [
        "array real general\n3\n6\n0\n8\n",
        "array integer\n3 1\n6\n0\n8\n",
        "coordinate real general\n3 2\n3 8\n1 6\n",
        "coordinate complex general\n3 2\n1 6 0\n3 8 0\n",
    ],
)
def test_vectors(read, text):
    assert_array_equal(read(f"%%MatrixMarket vector {text}", rows=3), [6, 0, 8])


def test_decimal_commas_need_the_option(read):
    text = GENERAL + "1 1 1\n1 1 1,5\n"
    with pytest.raises(FileError, match=r"line 3.*--decimal comma"):
        read(text)
    assert read(text, decimal=",") == 1.5


def test_a_symmetric_file_may_list_the_upper_triangle(read):
    assert_array_equal(read(SYMMETRIC + "2 2 2\n1 1 4\n1 2 3\n"), [[4, 3], [3, 0]])


def test_repeats_and_patterns_are_noted(read):
    request = Request()
    text = GENERAL.replace("real", "pattern") + "2 2 3\n1 1\n2 1\n1 1\n"
    assert_array_equal(read(text, request=request), [[2, 0], [1, 0]])
    assert ["pattern" in request.notes[0], "summed 1 " in request.notes[1]] == [True, True]


def test_right_hand_sides_are_in_column_order(read):
    text = "%%MatrixMarket matrix array real general\n3 2\n1\n2\n3\n4\n5\n6\n"
    assert_array_equal(read(text, rows=3), [[1, 4], [2, 5], [3, 6]])


def test_a_file_with_no_entries_is_zero(read):
    assert_array_equal(read(SYMMETRIC + "2 2 0\n"), np.zeros((2, 2)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("3 3 2\n1 1 4\n2 2 5\n", "the first line must be like"),
        (GENERAL.replace("real", "float"), "'float' in place of real or"),
        (GENERAL.replace("coordinate real", "array pattern"), "needs coordinates"),
        (GENERAL, "size is missing"),
        (GENERAL + "2 2\n", "line 2: expected the numbers of rows, columns, entries"),
        (GENERAL + "-2 -2 0\n", "line 2: expected"),
        (GENERAL + "0 0 0\n", "A is empty"),
        (GENERAL + "2 3 0\n", "must be square"),
        (GENERAL + "3000000000 3000000000 1\n1 1 1\n", "needs 72,000,000,000,000,000,000 bytes"),
        (GENERAL + "2 2 999999999999999\n1 1 1\n", "999,999,999,999,999 entries, but 1 follow"),
        (GENERAL + "2 2 1\n1 1 1\n2 2 1\n", "1 entries, but 2 follow"),
        (GENERAL + "2 2 1\n0 1 1\n", r"line 3: \(0, 1\) is no position.*start at 1"),
        (GENERAL + "2 2 1\n1 3 1\n", r"\(1, 3\) is no position"),
        (GENERAL + "2 2 1\n1.5 1 1\n", r"\(1.5, 1\) is no position"),
        (GENERAL + "2 2 1\n1 1 1 2\n", "line 3 has 4 values, but the banner calls for 3"),
        (GENERAL + "2 2 1\n1 1 1.5x\n", "line 3, column 3: '1.5x' is not a number"),
        (GENERAL + "2 2 1\n1 1 1+2j\n", "two real ones"),
        (GENERAL + "2 2 1\n2 1 nan\n", "NaN at row 2, column 1"),
        (SYMMETRIC + "2 2 2\n1 2 1\n2 1 1\n", "line 3.*mirror image is listed too"),
        (GENERAL.replace("real general", "complex hermitian") + "1 1 1\n1 1 2 1\n", "impossible"),
        (SYMMETRIC.replace("sym", "skew-sym") + "2 2 1\n1 1 1\n", "diagonal entry is impossible"),
    ],
)
def test_broken_files_name_the_cause(read, text, message):
    with pytest.raises(FileError, match=message):
        read(text, "A.MTX")
