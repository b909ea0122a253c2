import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ssblast_gemm.cli.files import FileError, Request, read_operand

SQUARE = "# rows: 2|# columns: 2"
M = [[4, 1], [2, 3]]
FULL = f"matrix|{SQUARE}| 4 1| 2 3"


def record(name, body):
    """What Octave's `save` writes for one variable; `body` has a bar for each line end."""
    return f"# name: {name}\n# type: {body}\n\n\n".replace("|", "\n")


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (FULL, M),
        (f"global {FULL}", M),
        (f"float {FULL}", M),
        (f"bool matrix|{SQUARE}| 1 0| 1 1", [[1, 0], [1, 1]]),
        (f"complex matrix|{SQUARE}| (1,2) (3,0)| (0,-1) (4,0)", [[1 + 2j, 3], [-1j, 4]]),
        ("int8 matrix|# ndims: 2| 2 2| 4| 2| 1| 3", M),
        (f"diagonal matrix|{SQUARE}|3|5", [[3, 0], [0, 5]]),
        (f"float complex diagonal matrix|{SQUARE}|(1,2)|(5,0)", [[1 + 2j, 0], [0, 5]]),
        ("permutation matrix|# size: 3|# orient: c|2|3|1", np.eye(3)[:, [1, 2, 0]]),
        ("permutation matrix|# size: 3|# orient: r|2|3|1", np.eye(3)[[1, 2, 0]]),
        (f"sparse matrix|# nnz: 3|{SQUARE}|1 1 4|2 1 2|2 2 3", [[4, 0], [2, 3]]),
        (f"sparse bool matrix|# nnz: 1|{SQUARE}|1 2 1", [[0, 1], [0, 0]]),
        (f"sparse complex matrix|# nnz: 1|{SQUARE}|2 1 (0,4)", [[0, 0], [4j, 0]]),
        (f"sparse matrix|# nnz: 0|{SQUARE}", [[0, 0], [0, 0]]),
        ("scalar|4", [[4]]),
        ("uint16 scalar|7", [[7]]),
        ("complex scalar|(1,2)", [[1 + 2j]]),
        ("bool|1", [[1]]),
        ("lazy_index|" + record("index_value", FULL), M),
    ],
)
def test_types(read, body, expected):
    assert_array_equal(read("# Created by Octave 10.3.0\n" + record("K", body)), expected)


@pytest.mark.parametrize("kind", ["range", "double_range"])
@pytest.mark.parametrize(
    ("numbers", "b"),
    [
        ("5 9 2", [5, 7, 9]),
        ("5 10 2", [5, 7, 9]),
        ("10 1 -3", [10, 7, 4, 1]),
        ("0 0.29999999999999999 0.10000000000000001", [0, 0.1, 0.2, 0.3]),
        ("7 2 0", [7, 7]),
    ],
)
def test_ranges(read, kind, numbers, b):
    text = record("b", f"{kind}|# base, limit, increment|{numbers}")
    assert_array_equal(read(text, rows=len(b)), b)


def test_a_title_above_the_first_variable(read):
    text = "My matrix\n" + record("S", f"sparse matrix|# nnz: 3|{SQUARE}|1 1 4|2 1 2|2 2 3")
    assert_array_equal(read(text), [[4, 0], [2, 3]])


def test_variables_among_strings_cells_functions_and_structs(tmp_path):
    decoy = record("A", "scalar|7")
    cell = "cell|# rows: 1|# columns: 2|" + 2 * record("<cell-element>", "scalar|7")
    members = record("c", cell) + record("K", FULL)
    path = tmp_path / "workspace.mat"
    path.write_text(
        record("A", FULL)
        + record("text", f"string|# elements: 1|# length: {len(decoy)}|{decoy}")
        + record("f", f"function handle|@<anonymous>|@(x) x + A|# length: 1|{decoy}")
        + record("model", f"scalar struct|# ndims: 2| 1 1|# length: 2|{members}")
        + record("n", "scalar|2")
    )
    request = Request()
    assert_array_equal(read_operand(str(path), request), M)
    assert request.notes == ["took A as A, out of A, model.K, n"]
    assert_array_equal(read_operand(f"{path}:model.K", Request()), M)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (f"matrix|{SQUARE}| 4 1", "should have 2 lines, but has 1"),
        (f"matrix|{SQUARE}| 4 1| 2", "line 6 has 1 numbers, but the header calls for 2"),
        (f"matrix|{SQUARE}| 4 1| 2 NA", "line 6, column 2: 'NA'"),
        ("matrix|# rows: two|# columns: 2", "lacks a valid 'rows'"),
        ("matrix|# ndims: 3| 1 1 2| 1| 1", r"must be square, but its shape is \(1, 1, 2\)"),
        (f"sparse matrix|# nnz: 1|{SQUARE}|3 1 4", r"line 6: \(3, 1\) is no position"),
        ("sparse matrix|# nnz: 0|# rows: 999999999|# columns: 999999999", "bytes of memory"),
        ("permutation matrix|# size: 2|# orient: c|1|1", "not a permutation"),
        ("double_range|1 Inf 1", "has no end"),
        ("double_range|1 1e15 1", "bytes of memory"),
        ("cell|# rows: 999999999|# columns: 999999999", "ends inside a struct or a cell"),
        ("string|# elements: 1|# length: 3|4 1", "no numeric array"),
    ],
)
def test_broken_files_name_the_cause(read, body, message):
    with pytest.raises(FileError, match=message):
        read(record("A", body))
