"""Solves 4x + y = 6, 2x + 3y = 8 from files as other programs and people save them."""

import gzip
import json
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

A, B = "4,1\n2,3\n", "6\n8\n"
LABELLED = "p,4,1\nq,2,3\n"


def save(a, b, encoding="utf-8"):
    """Writes the files, and returns the command that solves them."""
    Path("A.txt").write_text(a, encoding)
    if b is None:
        return "solve A.txt --json"
    Path("b.txt").write_text(b, encoding)
    return "solve A.txt b.txt --json"


def check(cli, command, x=(1, 2)):
    """Checks x, and returns the notes."""
    out, notes = cli.succeeds(command)
    assert_allclose(json.loads(out)["x"], x, rtol=1e-14)
    return notes


POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'4d' * 32}\nsize 8000\n"


@pytest.mark.parametrize("name", ["A.npz", "A.npy", "A.mat", "A.mtx.gz", "A.csv", "A"])
def test_a_git_lfs_pointer_is_named(cli, name):
    Path(name).write_text(POINTER)
    assert "Git LFS pointer" in cli.fails(f"solve {name}")


@pytest.mark.parametrize(
    ("name", "text"),
    [("A.npy", A), ("A.NPZ", "size 8000\n"), ("A.mat", "404 Not Found\n"), ("A.npy.gz", A)],
)
def test_a_binary_suffix_is_never_a_table(cli, name, text):
    Path(name).write_bytes(gzip.compress(text.encode()) if "gz" in name else text.encode())
    assert "Git LFS" in cli.fails(f"solve {name}")


def test_only_the_last_suffix_says_binary(cli):
    Path("A.npy.txt").write_text(A)
    check(cli, "solve A.npy.txt --json", [1, 1])


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (LABELLED, "q,8\np,6\n"),
        (LABELLED, "Q 8\nP 6\n"),
        (LABELLED, "8,q\n6,p\n"),
        (LABELLED, "q,p\n8,6\n"),
        (LABELLED, ",name,b\n0,q,8\n1,p,6\n"),
        ("4 1 left end\n2 3 tip\n", "tip;8\nleft end;6\n"),
        ("p,q\n4,1\n2,3\n", "q,8\np,6\n"),
        (",x,y\n17,4,1\n40,2,3\n", "id,b\n40,8\n17,6\n"),
        (",x,y\n0,4,1\n1-4,2,3\n", "1-4,8\n0,6\n"),
        ('"","V1","V2"\n"1",4,1\n"2",2,3\n', '"","x"\n"2",8\n"1",6\n'),
    ],
)
def test_the_same_labels_are_matched_by_name(cli, a, b):
    assert "by name" in check(cli, save(a, b))


def test_every_column_of_b_follows_the_labels(cli):
    a, b = "p,1,0,0\nq,0,1,0\nr,0,0,1\n", "q,2,20\nr,3,30\np,1,10\n"
    check(cli, save(a, b), [[1, 10], [2, 20], [3, 30]])


def test_x_follows_the_columns(cli):
    assert "order of the columns" in check(cli, save(",q,p\np,1,4\nq,3,2\n", B), [2, 1])


@pytest.mark.parametrize("b", ['"","x"\n"1",\n"2",\n', "id,x\n1,\n2,\n"])
def test_row_numbers_beside_empty_cells_are_not_b(cli, b):
    assert "only row numbers" in cli.fails(save(A, b))


@pytest.mark.parametrize(("line", "value"), [("8,", 8), (",8", 0.8)])
def test_an_empty_cell_does_not_make_two_columns_one(read, line, value):
    with pytest.raises(ValueError, match="line 2: a comma"):
        read(f"6,1\n{line}\n7,2\n", rows=3)
    assert read(f"6,1\n{line}\n7,2\n", rows=3, decimal=",").tolist() == [6.1, value, 7.2]


def test_labels_in_a_code_page_stay_apart(cli):
    check(cli, save("ад,4,1\nяд,2,3\n", "яд,8\nад,6\n", "cp1251"))


@pytest.mark.parametrize("b", ["q,8\nr,6\n", "q,8\nq,6\n"])
def test_labels_that_match_only_in_part_are_refused(cli, b):
    assert "row 1 is labelled 'q', but A's is 'p'" in cli.fails(save(LABELLED, b))


def test_unrelated_labels_keep_the_order(cli):
    assert "keep the file's order" in check(cli, save(LABELLED, "v,6\nu,8\n"))
    assert "keep the file's order" in check(cli, save("Case 1\n4 1\n2 3\n", ",x\n1,6\n2,8\n"))
    assert check(cli, save(",x,y\n0,4,1\n1,2,3\n", '"","x"\n"1",6\n"2",8\n')) == ""


@pytest.mark.parametrize(
    "b",
    [
        '"","x"\n"1",6\n"2",8\n',
        '"";"x"\n"1";6\n"2";8\n',
        '"x"\n"1",6\n"2",8\n',
        ",x\n1,6\n2,8\n",
        "id,load\n1,6\n2,8\n",
        "[1] 6 8\n",
        "[1] 6\n[2] 8\n",
    ],
)
def test_vectors_from_r_and_pandas(cli, b):
    check(cli, save(A, b))


@pytest.mark.parametrize("delimiter", ",;\t ")
@pytest.mark.parametrize(
    "labels",
    [
        ("0-4", "5-9"),
        ("<5", "85+"),
        ("1st", "2nd"),
        ("01 Farming", "02 Real estate"),
        ("1 Farming", "2 Mining"),
        ("2020Q1", "2020Q2"),
        ("1/2/2020", "2020-03-01"),
        ('"(0, 5]"', '"(5, 10]"'),
    ],
    ids="".join,
)
def test_labels_that_start_like_numbers(cli, labels, delimiter):
    a, b = "{0}|4|1\n{1}|2|3\n", "{1}|8\n{0}|6\n"
    check(cli, save(*(text.replace("|", delimiter).format(*labels) for text in (a, b))))


def test_a_number_after_a_name_is_not_data(cli):
    a, b = "Node 1 4 1\nNode 2 2 3\n", "Node 1 6\nNode 2 8\n"
    assert "--b-index" in cli.fails(save(a, b))
    check(cli, save(a, b) + " --b-index")


def test_a_header_of_labels_that_start_like_numbers(cli):
    check(cli, save('"0" "1-4" "5+"\n"0" 2 0 0\n"1-4" 0 2 0\n"5+" 0 0 2\n', "2 4 6"), [1, 2, 3])


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("A =\n\n   1.0e+03 *\n\n    0.0040    0.0010\n    0.0020    0.0030\n\n>> ", B),
        ("A = 1.0e-003 *\n 4000 1000\n 2000 3000\n", B),
        (A, "b =\n  1×2 single row vector\n  1.0e+02  *\n  0.0600  0.0800\n"),
        ("1.0e+01 *\n Column 1\n 0.4\n 0.2\n Column 2\n 0.1\n 0.3\n", B),
        (A, " Columns 1 and 2:\n 6 8\n"),
        ("     [,1]\n[1,]    4\n[2,]    2\n     [,2]\n[1,]    1\n[2,]    3\n", B),
        (" 0.4E 01 0.1E 01\n 0.2E 01 0.3E 01\n", "0.6D 01\n0.8D 01\n"),
    ],
)
def test_what_matlab_octave_r_and_fortran_print(cli, a, b):
    check(cli, save(a, b))


@pytest.mark.parametrize(
    ("a", "message"),
    [
        ("4,1,6\n2,3,8\n", "[A b]"),
        ("1,1,3\n2,3,8\n", "[A b]"),
        ("x y rhs\n1 1 3\n2 3 8\n", "[A b]"),
        ("4\n1\n2\n3\n", "one entry a line"),
        ("4 1 2 3\n", "all on one"),
        ("1 1 4\n1 2 1\n2 1 2\n2 2 3\n", "row, column and value"),
        ("(1,1) 4\n(2,2) 3\n", "printed sparse matrix"),
        ("(0, 0)\t(4+1j)\n(1, 1)\t(3+0j)\n", "printed sparse matrix"),
        ("A = [\n4 1\n2 3\n]';\n", 'line 4: "]\';" is not evaluated'),
        ("A = 0.5 * [\n4 1\n2 3\n];\n", "not evaluated"),
        ("A = 1e-3 * ...\n[4 1\n2 3];\n", "not evaluated"),
        ("A = -[\n4 1\n2 3\n];\n", "not evaluated"),
        ("A = np.array([\n4, 1,\n2, 3,\n]).T\n", "not evaluated"),
        ("A = inv(\n[4 1; 2 3]\n)\n", "not evaluated"),
        ("A = inv([4 1; 2 3])\n", "no rows of numbers"),
        ("array([[4, 1], [2, 3]], dtype=float) * f(2)\n", "follows the closing bracket"),
        ("Column 1\n4\n2\nColumn 2\n1\n", "same number of lines"),
    ],
)
def test_other_layouts_are_named(cli, a, message):
    assert message in cli.fails(save(a, None))


def test_a_counting_column_numbers_the_rows_if_b_is_elsewhere(cli):
    check(cli, save("1,4,1\n2,2,3\n", B))
    check(cli, save("index,x,y\n1,4,1\n2,2,3\n", None), [1, 1])


def harwell_boeing(form, values):
    """The matrix diag(values), with b = (3, 3) stored beside it."""
    lines = [
        "title",
        "".join(f"{count:14}" for count in (4, 1, 1, 1, 1)),
        f"{'RUA':14}{2:14}{2:14}{2:14}{0:14}",
        f"{'(3I2)':16}{'(2I2)':16}{form:20}(2F4.1)",
        f"{'F':14}{1:14}{0:14}",
    ]
    return "\n".join([*lines, " 1 2 3", " 1 2", values, "  30 3.0"])


@pytest.mark.parametrize(
    ("form", "values"),
    [
        ("(2F10.3)", "      1500     1.000"),
        ("(2F10.3)", "1500      1 000"),
        ("(1P,2F10.3)", "    15.000     10000"),
        ("(-1P2F10.3)", "     0.150     0.100"),
        ("(1P,2E10.3)", " 1.500E+00 1.000D+00"),
        ("(2E10.3)", "  0.15E 01   0.1E 01"),
        ("(2E8.2)", "0.15E 0110.0E-01"),
        ("(2ES10.3)", "      15E2   0.1+001"),
        ("(2(1X,F5.3))", "  1500  1000"),
        ("(BZ,2F5.3)", " 15 0 1  0"),
        ("(2E20.12)", "1.5 1"),
    ],
)
def test_harwell_boeing_follows_fortran(cli, form, values):
    check(cli, save(harwell_boeing(form, values), None), [2, 3])
