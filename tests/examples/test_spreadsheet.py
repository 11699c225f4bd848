"""A table gives the same numbers however it is saved, or an error that names the cause."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

PLAIN = "größe,age,price\n1.5,3,1200.25\n-0.25,40,900\n2,7,15000\n"
GERMAN = PLAIN.replace(",", ";").replace(".", ",")
VALUES = np.array([[1.5, 3, 1200.25], [-0.25, 40, 900], [2, 7, 15000]])

SAME = {
    "plain": PLAIN,
    "no last newline": PLAIN.strip(),
    "windows": PLAIN.replace("\n", "\r\n").encode("cp1252"),
    "old mac": PLAIN.replace("\n", "\r"),
    "byte-order mark": PLAIN.encode("utf-8-sig"),
    "unicode text": PLAIN.replace(",", "\t").encode("utf-16"),
    "semicolons": PLAIN.replace(",", ";"),
    "bars": PLAIN.replace(",", "|"),
    "aligned": PLAIN.replace(",", "   ").replace("\n", " \n "),
    "spaces after commas": PLAIN.replace(",", " , "),
    "decimal commas": GERMAN,
    "decimal commas and tabs": GERMAN.replace(";", "\t"),
    "decimal commas and spaces": GERMAN.replace(";", " "),
    "quoted decimal commas": 'größe,age,price\n"1,5",3,"1200,25"\n"-0,25",40,900\n2,7,15000\n',
    "declared separator": "sep=;\n" + GERMAN,
    "thousands": PLAIN.replace("1200.25", '"1,200.25"').replace("15000", '"15,000"'),
    "german thousands": GERMAN.replace("1200", "1.200").replace("15000", "15.000"),
    "french thousands": GERMAN.replace("1200", "1\u202f200").replace("15000", "15\xa0000"),
    "swiss thousands": PLAIN.replace("1200", "1'200"),
    "currency": GERMAN.replace(",25\n", ",25 €\n").replace("900", "900 €"),
    "accounting": PLAIN.replace("-0.25", "(0.25)").replace("900", "$900"),
    "percent": PLAIN.replace("1.5", "150%").replace("-0.25", "−25 %"),
    "exponent": GERMAN.replace("15000", "1,5E+04"),
    "empty rows": "\n;;\n" + GERMAN.replace("\n", "\n;;\n \n"),
    "empty columns": "".join(f",{line},,\n" for line in PLAIN.splitlines()),
    "a separator after the data only": PLAIN.replace("0\n", "0,\n").replace("5\n", "5,\n"),
    "title and footnote": f"Prices, 2024;;\n\n{GERMAN}Source: us\n",
    "total": PLAIN + "Total,50,17100.25\n",
    "repeated header": PLAIN.replace("900\n", "900\ngröße,age,price\n"),
    "index": "".join(f"{i - 1 if i else ''},{x}\n" for i, x in enumerate(PLAIN.splitlines())),
    "text": "".join(f'"a; b|\nc",{line}\n' for line in PLAIN.splitlines()),
    "no target": PLAIN + "1,2,\n3,4,N/A\n",
}

REFUSED = {
    "a;b\n1,234;2\n5,678;3\n": r"'1,234' \(line 2, column 'a'\) could be 1.234 or 1234.*--decimal",
    "a;b\n1;2\n5.678;3\n": "line 3.*could be 5.678 or 5678",
    'a,b\n"1,234",2\n5,3\n': "could be 1.234 or 1234",
    "a;b\n1,5;2\n3;2.5\n": "'2.5'.*decimal point, but '1,5'.*decimal comma",
    "a,b\n1,2\n1,5,2\n3,4\n": "Line 3 has 3 cells, but most lines have 2.*decimal comma",
    "a,b\n1,5,2,5\n3,5,4,5\n": "Line 1 has 2 cells, but most lines have 4.*decimal comma",
    "a,b,c\n1,2,3\n4,5\n6,7,8\n": "Line 3 has 2 cells",
    "a,b\n1,2\n\n1O,3\n": r"'1O' \(line 4, column 'a'\) is not a number.*--drop",
    "a,b\n1,2\n1e999,3\n": "'1e999'.*is not a number",
    "a,b\n1,$2\n3,€4\n": "different currencies",
    "a,b\n1,x\n2,y\n": "The target, 'b', holds no numbers.*--target",
    "a,b\nx,1\ny,2\n": "No column of numbers",
    "a,a,b\n1,2,3\n4,5,6\n": "the name 'a' twice",
    "a,,b\n1,2,3\n4,5,6\n": "no name after 'a'",
    "town,2019,2020\nUlm,1,2\nBonn,3,4\n": "names or a row of data.*--header",
    "0,1\n5,6\n7,8\n": "names or a row of data",
    "1,5 200,5\n2,5 300,5\n": "whether commas or spaces.*--separator",
    "a\n1\n2\n": "one column",
    "a,b\n": "no rows",
    "\ufeff\n \n": "empty",
    "PK\x03\x04\x14": "workbook",
    "a\0,\0b\0": "encoding",
}


@pytest.fixture
def read(paper_module, tmp_path):
    def read(content, **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return paper_module("spreadsheet").read_table(path, **options)

    return read


@pytest.mark.parametrize("name", SAME)
def test_every_way_of_saving_gives_the_same_table(read, name):
    table = read(SAME[name])
    assert_array_equal(np.c_[table.X, table.y], VALUES)
    assert (table.features, table.target) == (["größe", "age"], "price")


@pytest.mark.parametrize(
    "name", ["title and footnote", "total", "repeated header", "index", "text", "no target"]
)
def test_what_is_left_out_is_noted(read, name):
    assert "Left out" in read(SAME[name]).notes[0]
    assert read(PLAIN).notes == []


@pytest.mark.parametrize(("content", "message"), REFUSED.items(), ids=range(len(REFUSED)))
def test_a_doubtful_file_is_refused_with_the_cause(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


def test_options_settle_the_doubts(read):
    assert read("a;b\n1;1,234\n", decimal=",").y == [1.234]
    assert read("a;b\n1;1,234\n", decimal=".").y == [1234]
    assert read("0,1\n5,6\n", header=True).y.tolist() == [6]
    assert read("0,1\n5,6\n", header=False).y.tolist() == [1, 6]
    assert read("a,b,c\n1,2,3\nx,5,6\n", drop=["a"], target=" B").y.tolist() == [2, 5]
    with pytest.raises(ValueError, match="Check --decimal"):
        read(GERMAN, decimal=".")
    with pytest.raises(ValueError, match=r"no column 'cost'.*'price'"):
        read(PLAIN, target="cost")


def test_decimal_commas_between_spaces_are_not_separators(read):
    assert read("1,5 2,25\n3,5 4,75\n").y.tolist() == [2.25, 4.75]
    assert read("1,5 200,5\n2,5 300,5\n", separator="space").y.tolist() == [200.5, 300.5]
    assert read("1, 2, 3\n4, 5, 6\n").y.tolist() == [3, 6]


def test_three_decimals_between_commas_are_decimals(read):
    assert read("a,b\n1,1.234\n").y == [1.234]


def test_a_file_without_a_header_keeps_its_first_row(read):
    table = read(GERMAN.split("\n", 1)[1])
    assert_array_equal(np.c_[table.X, table.y], VALUES)
    assert table.target == "3"


def test_gaps_in_features_stay_gaps(read):
    assert_array_equal(read("a,b,c\n,1,2\n3,?,4\n").X, [[np.nan, 1], [3, np.nan]])
