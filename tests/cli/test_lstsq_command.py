import json

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

A = np.array([[1.5, 2.5], [3.5, 4.25], [5.5, 7.5]])
B = np.array([1.0, 2, 4])


@pytest.mark.parametrize("a", [A, A.T, A[:2]])
@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("A.npy", np.save),
        ("A.txt", np.savetxt),
        ("A.mtx", scipy.io.mmwrite),
        ("A.mtx", lambda name, a: scipy.io.mmwrite(name, scipy.sparse.coo_array(a))),
        ("A.mat", lambda name, a: scipy.io.savemat(name, {"A": a})),
    ],
)
def test_any_shape_from_any_file(cli, a, name, save):
    save(name, a)
    np.savetxt("b.txt", B[: len(a)])
    document = json.loads(cli.succeeds(f"lstsq {name} b.txt --json --precision fp16")[0])
    assert_allclose(document["x"], np.linalg.pinv(a) @ B[: len(a)], rtol=1e-12)
    assert (document["report"]["rank"], document["warnings"]) == (2, [])


@pytest.mark.parametrize(
    "text",
    [
        ",0,1\n0,1.5,2.5\n1,3.5,4.25\n2,5.5,7.5\n",
        "0,1\n1.5,2.5\n3.5,4.25\n5.5,7.5\n",
        "name,0,1\np,1.5,2.5\nq,3.5,4.25\nr,5.5,7.5\n",
        '"u" "v"\n"1" 1.5 2.5\n"2" 3.5 4.25\n"3" 5.5 7.5\n',
        '"u" "v"\n"3" 1.5 2.5\n"7" 3.5 4.25\n"8" 5.5 7.5\n',
        "        u     v\n2001  1.5  2.50\n2002  3.5  4.25\n2003  5.5  7.50\n",
        "id;u;v\n1;1,5;2,5\n2;3,5;4,25\n3;5,5;7,5\n",
        ",name,u,v\n7,p,1.5,2.5\n3,q,3.5,4.25\n4,r,5.5,7.5\n",
        "index,name,u,v\n7,p,1.5,2.5\n3,q,3.5,4.25\n4,r,5.5,7.5\n",
        ",Unnamed: 0,u,v\n0,0,1.5,2.5\n1,1,3.5,4.25\n2,2,5.5,7.5\n",
        "Unnamed: 0.1,Unnamed: 0,u,v\n0,0,1.5,2.5\n1,1,3.5,4.25\n2,2,5.5,7.5\n",
        ",Unnamed: 0.1,Unnamed: 0,u,v\n0,0,0,1.5,2.5\n1,1,1,3.5,4.25\n2,2,2,5.5,7.5\n",
        "1.5\t\t2.5\n3.500000000\t4.25\n5.5\t\t7.5\n",
        "01 Farming 1.5 2.5\n05 Mining 3.5 4.25\n10 Real estate 5.5 7.5\n",
        "3 2\n1.5 2.5\n3.5 4.25\n5.5 7.5\n",
        "[[1.5, 2.5], [3.5, 4.25], [5.5, 7.5]]",
    ],
)
def test_headers_and_labels_are_not_data(read, text):
    assert_array_equal(read(text, is_square=False), A)


@pytest.mark.parametrize(
    ("text", "expected", "note"),
    [
        ("1,2\n3,4\n5,6\n", [[1, 2], [3, 4], [5, 6]], "commas as separating"),
        ("1,200\n3,400\n4,100\n", [[1, 200], [3, 400], [4, 100]], "kept the columns apart"),
        ("1 1\n2 1\n3 1\n", [[1, 1], [2, 1], [3, 1]], "first column as data"),
        ("0 1\n0.5 1\n2 1\n", [[0, 1], [0.5, 1], [2, 1]], "line 1 as data"),
        ("t,cos\n0,1\n0.5,0.9\n1,0.5\n", [[0, 1], [0.5, 0.9], [1, 0.5]], "line 2 as data"),
        ("t one\n1 1\n2 1\n3 1\n", [[1, 1], [2, 1], [3, 1]], ""),
        ("I,one\n1,1\n2,1\n3,1\n", [[1], [1], [1]], "first column as row numbers"),
        ("id,one\n17,1\n11,1\n12,1\n", [[17, 1], [11, 1], [12, 1]], "first column as data"),
        ("Design\n5 1\n2 1\n3 1\n", [[5, 1], [2, 1], [3, 1]], ""),
        ("u,v,w\n5,1.5,\n2,1,\n3,1,\n", [[5, 1.5], [2, 1], [3, 1]], "no values under 'w'"),
        ("u,v,w\n,5,1.5\n,2,1\n,3,1\n", [[5, 1.5], [2, 1], [3, 1]], "no values under 'u'"),
        ("p 1 2\nq 3 4\nr 5 7\n", [[1, 2], [3, 4], [5, 7]], "row labels"),
    ],
)
def test_numbers_that_may_be_data_are_data(cli, folder, text, expected, note):
    (folder / "A.csv").write_text(text)
    np.save("b.npy", B)
    document = json.loads(cli.succeeds("lstsq A.csv b.npy --json")[0])
    assert_allclose(document["x"], np.linalg.pinv(expected) @ B, rtol=1e-12, atol=1e-14)
    assert note in " ".join(document["notes"])


@pytest.mark.parametrize("text", ["u,v\nNA,NA\n1,2.5\n3,4\n", "u,v\n1,2.5\n3,4\nNA,NA\n"])
def test_a_row_of_missing_values_is_no_header_or_footnote(read, text):
    with pytest.raises(ValueError, match="column 1: 'NA' is not a number"):
        read(text, is_square=False)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("age,is_m,is_f\n19,True,False\n33,False,True\n28,True,False\n", "as 1 and 0"),
        ("smokes,age\nTRUE,19\nFALSE,33\nTRUE,28\n", "as 1 and 0"),
        ("age,sex,bmi\n19,f,27.9\n33,m,22.7\n28,m,33.1\n", "a value and then text"),
    ],
)
def test_a_variable_is_not_dropped_as_a_label(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text, is_square=False)


@pytest.mark.parametrize(
    "text", ["0.5\t\t1\n\t1.5\t1\n2.5\t\t1\n", "a\tb\tc\n0.5\t\t1\n1.5\t1\t\n2.5\t\t1\n"]
)
def test_empty_cells_between_tabs_are_not_closed_up(read, text):
    with pytest.raises(ValueError, match=r"line [12].*empty"):
        read(text, is_square=False)


def test_repeated_entries_of_a_small_type_do_not_overflow(cli):
    entries = np.array([100, 100, 1, 1], np.int8), ([0, 0, 1, 2], [0, 0, 1, 2])
    scipy.sparse.save_npz("A.npz", scipy.sparse.coo_array(entries))
    np.save("b.npy", B)
    assert_allclose(json.loads(cli.succeeds("lstsq A.npz b.npy --json")[0])["x"], B / [200, 1, 1])


def test_one_column_with_decimal_commas(read):
    assert_array_equal(read("1,5\n2,5\n", is_square=False, decimal=","), [[1.5], [2.5]])


def test_the_unknowns_names_do_not_reorder_b(cli, folder):
    (folder / "A.csv").write_text("u,v,w\n1,0,0\n0,1,0\n")
    (folder / "b.csv").write_text("w,5\nv,7\n")
    assert json.loads(cli.succeeds("lstsq A.csv b.csv --json")[0])["x"] == [5, 7, 0]


def test_a_deficient_rank_is_a_warning_unless_rcond_is_given(cli):
    np.savez("system.npz", A=np.ones((3, 2)), b=B)
    out, err = cli.succeeds("lstsq system.npz -o x.npy")
    assert "warning: A is rank-deficient" in err and "rank            1" in out
    assert_allclose(np.load("x.npy"), [7 / 6] * 2)
    assert "warning" not in cli.succeeds("lstsq system.npz --rcond 1e-9")[1]


def test_without_b_ones_are_promised_only_at_full_column_rank(cli):
    for a, is_promised in ((A, True), (A.T, False)):
        np.save("A.npy", a)
        assert ("all ones" in cli.succeeds("lstsq A.npy")[1]) == is_promised


def test_the_plot_is_drawn(cli, folder):
    pytest.importorskip("matplotlib")
    np.save("A.npy", A)
    cli.succeeds("lstsq A.npy --plot steps.svg")
    assert "<svg" in (folder / "steps.svg").read_text()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("solve A.npy b.npy", "for least squares, use the lstsq command"),
        ("lstsq A.npy short.npy", "b must have 3 rows"),
        ("lstsq b.npy b.npy", "A must be a matrix"),
        ("lstsq A.npy b.npy --rcond -1", "rcond must be"),
        ("lstsq A.npy b.npy --tol 1e-3", "unrecognized arguments"),
    ],
)
def test_refusals(cli, command, message):
    for name, array in (("A", A), ("b", B), ("short", B[:2])):
        np.save(name, array)
    assert message in cli.fails(command)
