import bz2
import gzip
import io
import lzma
import time

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_array_equal

from ssblast_gemm.cli.files import FileError, Request

M = [[4.5, -1], [2, 3000.25]]
SPELLINGS_OF_M = {
    "commas": "4.5,-1\n2,3000.25\n",
    "commas and spaces": " 4.5, -1\n 2, 3000.25",
    "trailing commas": "4.5,-1,\n2,3000.25,\n",
    "tabs": "4.5\t-1\n2\t3000.25\n",
    "aligned with tabs": "4.5\t\t-1\n2\t3000.25\n",
    "spaces": "   4.5    -1\n     2 3000.25\n",
    "bars": "4.5|-1\n2|3000.25\n",
    "semicolons": "4.5;-1\n2;3000.25\n",
    "semicolons with decimal commas": "4,5;-1\n2;3000,25\n",
    "tabs with decimal commas": "4,5\t-1\n2\t3000,25\n",
    "spaces with decimal commas": "4,5 -1\n2 3000,25\n",
    "quoted decimal commas": '"4,5",-1\n2,"3000,25"\n',
    "quoted": '"4.5","-1"\n"2","3000.25"\n',
    "German thousands": "4,5;-1\n2;3.000,25\n",
    "French thousands": "4,5;-1\n2;3\u202f000,25\n",
    "English thousands": '4.5,-1\n2,"3,000.25"\n',
    "Swiss thousands": "4.5;-1\n2;3'000.25\n",
    "rows that end in semicolons": "4.5 -1;\n2 3000.25;\n",
    "Fortran exponents": "0.45D+01 -0.1d1\n0.2Q+01 0.300025+004\n",
    "signs and capitals": "+4.5E0,\N{MINUS SIGN}1.\n.2e1,3000.25\n",
    "Windows line ends": "4.5,-1\r\n2,3000.25\r\n\x1a",
    "old Mac line ends": "4.5,-1\r2,3000.25\r",
    "blank lines": "\n4.5,-1\n\n,\n2,3000.25\n \n",
    "comments": "# made by, say; numpy\n% 1 2\n4.5 -1\n! 3\n2 3000.25\n",
    "Excel's hint": "sep=;\n4,5;-1\n2;3000,25\n",
    "header": "x,y\n4.5,-1\n2,3000.25\n",
    "header with commas": '"x, m";"y, m"\n4,5;-1\n2;3000,25\n',
    "title and footnote": "Matrix 7, of 2024\n\nx y\n4.5 -1\n2 3000.25\nSource: the lab\n",
    "offset in its sheet": ",,Stiffness,\n,,4.5,-1\n,,2,3000.25\n",
    "size first": "2 2\n4.5 -1\n2 3000.25\n",
    "order first": "2\n4.5 -1\n2 3000.25\n",
    "pandas": ",0,1\n0,4.5,-1\n1,2,3000.25\n",
    "pandas without index": "0,1\n4.5,-1\n2,3000.25\n",
    "pandas without header": "0,4.5,-1\n1,2,3000.25\n",
    "pandas with node numbers": ",17,40\n17,4.5,-1\n40,2,3000.25\n",
    "pandas printed": "     0        1\n0  4.5       -1\n1    2  3000.25\n",
    "R write.csv": '"","V1","V2"\n"1",4.5,-1\n"2",2,3000.25\n',
    "R write.csv2": '"";"V1";"V2"\n"1";4,5;-1\n"2";2;3000,25\n',
    "R write.table": '"V1" "V2"\n"1" 4.5 -1\n"2" 2 3000.25\n',
    "named rows": "node,a,b\na,4.5,-1\nb,2,3000.25\n",
    "named rows, numbered columns": ",0,1\na,4.5,-1\nb,2,3000.25\n",
    "title as wide as a row": "Case 1\n4.5 -1\n2 3000.25\nRun 2\n",
    "title that starts with a number": "2 x 2 matrix\n4.5 -1\n2 3000.25\n",
    "title over the size": "Case 1\n2 2\n4.5 -1\n2 3000.25\n",
    "long preamble": "no number here\n" * 6000 + "4.5 -1\n2 3000.25\n",
    "comments after rows": "4.5,-1 # note, 7\n2,3000.25#note\n",
    "other comments after rows": "4.5 -1; % first\n2 3000.25 ! 2nd\n",
    "names with a hash": "Node #1,4.5,-1\nNode #2,2,3000.25 # last\n",
    "names last": "x,y,name\n4.5,-1,a\n2,3000.25,b\n",
    "names of two words last": "4.5 -1 left end\n2 3000.25 tip\n",
    "pandas with names last": ",x,y,name\n0,4.5,-1,a\n1,2,3000.25,b\n",
    "fields that touch": " 4.5E+00-1.00E+00\n 2.0D+00+3.00025D+03\n",
    "fixed-point fields that touch": "4.50-1.00\n2.00 3000.25\n",
    "no-break thousands between spaces": "4,5 -1\n2 3\xa0000,25\n",
    "R printed": "     [,1]    [,2]\n[1,]  4.5   -1.00\n[2,]  2.0 3000.25\n",
    "NumPy printed": "[[ 4.5 -1. ]\n [ 2.\n   3000.25]]\n",
    "torch printed": "A is\ntensor([[4.5, -1.],\n        [2., 3000.25]], dtype=torch.float64)\n",
    "JSON": "[[4.5,-1],[2,3000.25]]",
    "indented JSON": "[\n [\n  4.5,\n  -1\n ],\n [\n  2,\n  3000.25\n ]\n]\n",
    "a list for each row": "[4.5, -1]\n[2, 3000.25]\n",
    "braces": "{{4.5, -1}, {2, 3000.25}}",
    "MATLAB code": "A = [4.5 -1; 2 3000.25];\n",
    "MATLAB code on two lines": "A = [4.5, -1\n     2, 3000.25]\n",
    "comments like Octave's": "# name: K\n# type: stiffness\n4.5 -1\n2 3000.25\n",
    "named index": "equation,x,y\n1,4.5,-1\n2,2,3000.25\n",
}


@pytest.mark.parametrize("spelling", SPELLINGS_OF_M)
def test_spellings_of_a_matrix(read, spelling):
    assert_array_equal(read(SPELLINGS_OF_M[spelling]), M)


UNICODE = ["utf-8", "utf-8-sig", *(f"utf-{n}{end}" for n in (16, 32) for end in ("", "-le", "-be"))]


@pytest.mark.parametrize("encoding", [*UNICODE, "cp1252"])
@pytest.mark.parametrize("header", ["", "Größe;Maß\n"])
def test_encodings(read, encoding, header):
    assert_array_equal(read(f"{header}4,5;-1\n2;3000,25\n".encode(encoding)), M)


@pytest.mark.parametrize("encoding", UNICODE)
@pytest.mark.parametrize(
    ("text", "b"), [("4", [4]), ("6\n8", [6, 8]), ("6\r\n−8\r\n\x1a", [6, -8])]
)
def test_tiny_files_in_any_encoding(read, encoding, text, b):
    assert_array_equal(read(text.encode(encoding), rows=len(b)), b)


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("Узел", "cp1251"), ("节点", "gbk"), ("節点", "shift_jis"), ("Ü", "cp437")],
)
def test_labels_in_a_code_page(read, name, encoding):
    text = f"{name}\n{name},4.5,-1\n{name},2,3000.25\n"
    assert_array_equal(read(text.encode(encoding)), M)


@pytest.mark.parametrize("module", [gzip, bz2, lzma])
def test_compressed_whatever_the_name(read, module):
    assert_array_equal(read(module.compress(SPELLINGS_OF_M["commas"].encode()), "A.CSV"), M)


@pytest.mark.parametrize(
    "text",
    [
        "1.5\n-2\n7\n",
        "1.5,-2,7\n",
        "1.5 -2 7\n",
        "1,5\n-2\n7\n",
        "1,5;-2;7\n",
        "b\n1.5\n-2\n7\n",
        "3\n1.5\n-2\n7\n",
        "0\n1.5\n-2\n7\n",
        ",0\n0,1.5\n1,-2\n2,7\n",
        "Index,b\n1,1.5\n2,-2\n3,7\n",
        '"x"\n"1" 1.5\n"2" -2\n"3" 7\n',
        "u,1.5\nv,-2\nw,7\n",
        "u,v,w\n1.5,-2,7\n",
        "3\n1.5 -2 7\n",
        "3 1\n1.5 -2 7\n",
        "3;1\n1.5\n-2\n7\n",
        "Load case 1\n1.5 -2 7\n",
        "1.5 u\n-2 v\n7 w\n",
        "[ 1.5 -2.\n  7. ]\n",
        "[[1.5]\n [-2]\n [7]]\n",
        "b = [1.5; -2; 7];\n",
    ],
)
def test_spellings_of_a_vector(read, text):
    assert_array_equal(read(text, rows=3), [1.5, -2, 7])


@pytest.mark.parametrize(
    "text",
    [
        "1+2j,3\n-0.5j,4-1e1j\n",
        "1+2i\t3\n-0.5I\t4-1D1i\n",
        " (1+2j)  (3+0j)\n (0+-0.5j)  (4-10j)\n",
        "1 + 2i   3 + 0i\n0 - 0.5i   4 - 10i\n",
        "1.0 + 2.0im\t3\n-0.5im\t4.0 - 10.0im\n",
        "( 1.0, 2.0) (3.0,0.0)\n(0.0,-0.5D0) (4.0,-10.0)\n",
        "1+2i;3\n-0,5i;4-10i\n",
        "1 + 2*I,3\n-0.5*I,4 - 10*I\n",
        "1.0E+00+2.0E+00j 3\n-0.5j 4.0E+00-1.0E+01j\n",
        "[[1. +2.j  3. +0.j ]\n [0. -0.5j 4.-10.j ]]\n",
    ],
)
def test_spellings_of_complex_numbers(read, text):
    assert_array_equal(read(text), [[1 + 2j, 3], [-0.5j, 4 - 10j]])


def test_an_imaginary_unit_needs_no_digit(read):
    assert_array_equal(read("i,j\n1+i,i\n-j,1 - i\n"), [[1 + 1j, 1j], [-1j, 1 - 1j]])


def test_a_title_over_as_many_columns_as_it_has_words(read):
    b = [[4, 1, 0], [2, 3, 1]]
    assert_array_equal(read("Load case 1\n4 1 0\n2 3 1\n", rows=2), b)
    assert_array_equal(read("Load case 1\n4 1 0\n2 3 1\n5 6 7\n"), [*b, [5, 6, 7]])


@pytest.mark.parametrize(
    ("text", "options", "b", "note"),
    [
        ("1.000\n2.500", {"decimal": ","}, [1000, 2500], "points as grouping thousands"),
        ("1.000;2.500", {"decimal": ","}, [1000, 2500], "points as grouping thousands"),
        ("1.000\n2.500", {}, [1, 2.5], "if it groups thousands, pass --decimal comma"),
        ("1,000;2,500", {}, [1, 2.5], "if it groups thousands, pass --decimal point"),
        ("0.500\n2.500", {"decimal": ","}, [0.5, 2.5], "in spite of --decimal comma"),
        ("1.000.000\n2.500", {}, [1e6, 2500], "comma as the decimal mark"),
        ("1,000\n2,500", {"decimal": "."}, [1000, 2500], "commas as grouping thousands"),
        ("4,000.50\n2,500.25", {}, [4000.5, 2500.25], "commas as grouping thousands"),
        ("4,00,000.5\n2,50,000.0", {}, [400000.5, 250000], "commas as grouping thousands"),
        ("1 000\n2 500", {}, [1000, 2500], "spaces as grouping thousands"),
        ("999\n2 500", {}, [999, 2500], "spaces as grouping thousands"),
        ("6 600\n8 800", {}, [[6, 600], [8, 800]], "or group the thousands of one column"),
        ("999.5\n2,500.25", {}, [999.5, 2500.25], None),
        ("1\u202f200\n2\u202f500", {}, [1200, 2500], None),
        ("1.000\n2.500", {"decimal": "."}, [1, 2.5], None),
        ("6,60,600\n8,80,800", {}, [[6, 60, 600], [8, 80, 800]], None),
        ("4,200.5\n2,500.5", {"index_column": False}, [[4, 200.5], [2, 500.5]], None),
        ("[[4,200],[2,500]]", {}, [[4, 200], [2, 500]], None),
    ],
)
def test_grouped_thousands(read, text, options, b, note):
    request = Request(rows=2, **options)
    assert_array_equal(read(text, request=request), b)
    assert [note in each for each in request.notes] == [True] * bool(note)


@pytest.mark.parametrize("decimal", [None, ".", ","])
@pytest.mark.parametrize("text", ["4,200.50\n2,500.25", "b\n-4,200,100\n2,500,100", "1 200\n2 500"])
def test_thousands_or_columns_names_both_readings(read, text, decimal):
    with pytest.raises(FileError, match="separate two columns, or group the thousands of one"):
        read(text, rows=2, decimal=decimal)


@pytest.mark.parametrize(
    "text",
    [
        "the quick brown fox jumps, over the lazy dog\n" * 200_000,
        "on day 12 the fox jumps, over 3,5 or 1 200 lazy dogs\n" * 200_000,
        "4,1\n2," + "1" * 100_000 + "x\n",
        "4 1\n2 1.5-" + "1" * 100_000 + "x\n",
        "," * 100_000 + "1x,2\n",
        "[1]" + ", a=1" * 20_000,
    ],
    ids=["prose", "prose with numbers", "digits", "digits that touch", "margin", "keywords"],
)
def test_refusals_take_linear_time(read, text):
    start = time.process_time()
    with pytest.raises(FileError):
        read(text, rows=2)
    assert time.process_time() - start < 15  # under a second; minutes if it were quadratic


def test_a_square_table_is_all_data_even_if_it_counts(read):
    assert_array_equal(read("0,1,2\n1,5,6\n2,7,9\n"), [[0, 1, 2], [1, 5, 6], [2, 7, 9]])
    assert_array_equal(read("4,1\n2,3\n"), [[4, 1], [2, 3]])
    assert_array_equal(read("1,1\n2,3\n"), [[1, 1], [2, 3]])
    assert_array_equal(read("4\n"), [[4]])


def test_a_comma_that_could_be_either_needs_the_option(read):
    text = "1,5\n2,25\n"
    with pytest.raises(FileError, match=r"line 2.*'2,25'.*--decimal comma"):
        read(text, rows=2, index_column=False)
    with pytest.raises(FileError, match=r"--decimal comma"):
        read(text, rows=2)
    assert_array_equal(read(text, rows=2, decimal=","), [1.5, 2.25])
    assert_array_equal(read(text, rows=2, decimal=".", index_column=False), [[1, 5], [2, 25]])


def test_thousands_or_decimals_needs_the_option(read):
    text = "1,234\t5\n6\t7\n"
    with pytest.raises(FileError, match=r"line 1.*--decimal"):
        read(text)
    assert read(text, decimal=",")[0, 0] == 1.234
    assert read(text, decimal=".")[0, 0] == 1234


def test_a_counting_first_column_of_b_needs_the_option(read):
    text = "1 0.5\n2 0.25\n3 8\n"
    with pytest.raises(FileError, match="counts from 1 to 3; pass --b-index"):
        read(text, rows=3)
    assert_array_equal(read(text, rows=3, index_column=True), [0.5, 0.25, 8])
    assert_array_equal(read(text, rows=3, index_column=False), [[1, 0.5], [2, 0.25], [3, 8]])


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ("0,1\n4,1\n2,3\n", "took line 1 as a header"),
        ("1,4,1\n2,2,3\n", "took the first column as row numbers"),
        ("u,4,1\nv,2,3\n", "took the first column as row labels"),
        ("4,1,u\n2,3,v\n", "took the last column as row labels"),
        ("Case 1\n4 1\n2 3\n", "took line 1 as a header"),
        ("4,1\n2,3\nthe\nend\n", "skipped the text on line 3 to line 4"),
        ("4,1\n2,3\nend\n", "skipped the text on line 3"),
    ],
)
def test_what_is_dropped_on_a_guess_is_noted(read, text, note):
    request = Request()
    assert_array_equal(read(text, request=request), [[4, 1], [2, 3]])
    assert request.notes == [note]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "the file is empty"),
        ("\n# nothing\n", "no rows of numbers"),
        ("x,y\n", "no rows of numbers"),
        ("1,2,3\n4,5,6\n", r"must be square.*\(2, 3\)"),
        ("7,2,3\n4,5\n7,8,9\n", "line 2 has 2 fields, but others have 3"),
        ("7,2,3\n4,,6\n7,8,9\n", "line 2, column 2: the cell is empty"),
        (",1\n2,3\n", "line 1, column 1: the cell is empty"),
        ("7,2,3\n4,5,6\n7,8,9x\n", "line 3, column 3: '9x' is not a number"),
        ("7,2,3\nx,y,z\n7,8,9\n", "line 2, column 1: 'x'"),
        ("O.5,2\n3,4\n", "line 1, column 1: 'O.5'"),
        ("5,2\n#DIV/0!,4\n", "line 2, column 1: '#DIV/0!'"),
        ("5,2\n(3),4\n", r"'\(3\)' is not a number"),
        ("5,2\n3%,4\n", "'3%' is not a number"),
        ("4,5;0.25\n1,5;3\n", "'0.25' is not a number where the decimal mark is a comma"),
        ("5,2\n1_0,4\n", "'1_0' is not a number"),
        ("5,5;2\n3.5;4\n", "line 2, column 1: '3.5'"),
        ("5,2\n3,NaN\n", "A has NaN at row 2, column 2"),
        ("5,-1e999\n3,4\n", "A has Inf at row 1, column 2"),
        ("x 1\n2 3\n", "line 1, column 1: 'x'"),
        ("5,2,NA\n3,4,NA\n", "line 1, column 3: 'NA'"),
        ("5 2 %\n3 4 %\n", "line 1, column 3: '%'"),
        ("5,2\n3,1.#INF\n", "'1.#INF' is not a number"),
        ("5,2,#REF!\n3,4,#REF!\n", "'#REF!' is not a number"),
        ("4 1\n1.0e+03 *\n2 3\n", r"'\*' is not a number"),
        (b"4;1\n2;3\xa0000\n", "save the file as UTF-8"),
        ("[[4 1]\n [2 3]\n", "do not pair up"),
        ("[4 1; 2 3]'", "follows the closing bracket"),
        ("[[4 ... 1]\n [2 ... 3]]", r"line 1, column 2: '\.\.\.'"),
        ("[[[4 1]]\n [[2 3]]]", "other than one vector or matrix"),
        ("[[4, 1],\n [2]]", "line 2 has 1 fields"),
        (",x\n0,4\n1,2\n", "must be square"),
        ("\x7fELF\x02\x01\x01\0\0\0", "binary file"),
    ],
)
def test_broken_files_name_the_cause(read, text, message):
    with pytest.raises(FileError, match=rf"data\.txt: .*{message}"):
        read(text)


@pytest.mark.parametrize(
    "text", ["1.5;2,5\n2.5;3,5\n", "0.6e 01\n0.8e 01\n", "5%,2.5\n6%,3.5\n", "(5) 2.5\n(6) 3.5\n"]
)
def test_a_misspelt_column_of_b_is_not_taken_for_labels(read, text):
    with pytest.raises(FileError, match="line 1, column 1"):
        read(text, rows=2)


def test_b_of_the_wrong_length(read):
    with pytest.raises(FileError, match="b must have 3 rows"):
        read("5.5\n6\n", rows=3)
    with pytest.raises(FileError, match=r"b must have 3 rows.*line 1, .tbd., was skipped"):
        read("tbd\n5.5\n6\n", rows=3)


PROPERTY = settings(
    derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
FINITE = st.floats(allow_nan=False, allow_infinity=False)


@PROPERTY
@given(
    a=st.integers(1, 5).flatmap(lambda n: arrays(float, (n, n), elements=FINITE)),
    delimiter=st.sampled_from(",;\t "),
    decimal_comma=st.booleans(),
    exponent=st.sampled_from("eEdD"),
)
def test_every_bit_survives(read, a, delimiter, decimal_comma, exponent):
    text = io.StringIO()
    np.savetxt(text, a, delimiter=delimiter)
    text = text.getvalue().replace("e", exponent)
    if decimal_comma and delimiter != ",":
        text = text.replace(".", ",")
    assert read(text).tobytes() == a.tobytes()


@settings(PROPERTY, max_examples=500)
@given(text=st.text('0123.,;-+ \t\n\n"ejx#()[]|', max_size=24), rows=st.none() | st.integers(1, 3))
def test_any_text_gives_an_operand_or_one_line(read, text, rows):
    try:
        operand = read(text, rows=rows)
    except FileError as error:
        assert len(str(error).splitlines()) == 1
    else:
        assert Request(rows=rows).accepts(operand.shape)


def test_an_exponent_after_a_space_is_no_label(read):
    with pytest.raises(FileError, match="E-03"):
        read("1.5 E-03\n2.5 E-02\n", rows=2)
