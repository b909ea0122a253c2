import bz2
import gzip
import io
import lzma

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
    "named index": "equation,x,y\n1,4.5,-1\n2,2,3000.25\n",
}


@pytest.mark.parametrize("spelling", SPELLINGS_OF_M)
def test_spellings_of_a_matrix(read, spelling):
    assert_array_equal(read(SPELLINGS_OF_M[spelling]), M)


@pytest.mark.parametrize(
    "encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
@pytest.mark.parametrize("header", ["", "Größe;Maß\n"])
def test_encodings(read, encoding, header):
    assert_array_equal(read(f"{header}4,5;-1\n2;3000,25\n".encode(encoding)), M)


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
    ],
)
def test_spellings_of_complex_numbers(read, text):
    assert_array_equal(read(text), [[1 + 2j, 3], [-0.5j, 4 - 10j]])


def test_a_square_table_is_all_data_even_if_it_counts(read):
    assert_array_equal(read("0,1,2\n1,5,6\n2,7,9\n"), [[0, 1, 2], [1, 5, 6], [2, 7, 9]])
    assert_array_equal(read("4,1\n2,3\n"), [[4, 1], [2, 3]])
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
        (",x\n0,4\n1,2\n", "must be square"),
        ("\x7fELF\x02\x01\x01\0\0\0", "binary file"),
    ],
)
def test_broken_files_name_the_cause(read, text, message):
    with pytest.raises(FileError, match=rf"data\.txt: .*{message}"):
        read(text)


@pytest.mark.parametrize("text", ["1.5;2,5\n2.5;3,5\n", "5%,2.5\n6%,3.5\n", "(5) 2.5\n(6) 3.5\n"])
def test_a_misspelt_column_of_b_is_not_taken_for_labels(read, text):
    with pytest.raises(FileError, match="line 1, column 1"):
        read(text, rows=2)


def test_b_of_the_wrong_length(read):
    with pytest.raises(FileError, match="b must have 3 rows"):
        read("5.5\n6\n", rows=3)
    with pytest.raises(FileError, match=r"b must have 3 rows.*line 1, .NA., was skipped"):
        read("NA\n5.5\n6\n", rows=3)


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
@given(text=st.text('0123.,;-+ \t\n\n"ejx#()', max_size=24), rows=st.none() | st.integers(1, 3))
def test_any_text_gives_an_operand_or_one_line(read, text, rows):
    try:
        operand = read(text, rows=rows)
    except FileError as error:
        assert len(str(error).splitlines()) == 1
    else:
        assert Request(rows=rows).accepts(operand.shape)
