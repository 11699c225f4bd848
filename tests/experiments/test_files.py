"""A table gives the same numbers however it is saved, or an error that names the cause."""

import gzip
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sklaplace.experiments import __main__ as command

ROWS = "1.5,3,1200.25\n-0.25,40,900\n2,7,15000\n"
PLAIN = "größe,age,price\n" + ROWS * 8
GERMAN = PLAIN.replace(",", ";").replace(".", ",")
VALUES = np.array([[1.5, 3, 1200.25], [-0.25, 40, 900], [2, 7, 15000]] * 8)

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
    "quoted decimal commas": '"' + GERMAN.replace(";", '","').replace("\n", '"\n"')[:-1],
    "declared separator": "sep=;\n" + GERMAN,
    "thousands": PLAIN.replace("1200.25", '"1,200.25"').replace("15000", '"15,000"'),
    "german thousands": GERMAN.replace("1200", "1.200").replace("15000", "15.000"),
    "french thousands": GERMAN.replace("1200", "1\u202f200").replace("15000", "15\xa0000"),
    "swiss thousands": PLAIN.replace("1200", "1'200"),
    "currency": GERMAN.replace(",25\n", ",25 €\n").replace("900", "900 €"),
    "accounting": PLAIN.replace("-0.25", "(0.25)").replace("900", "$900"),
    "exponent": GERMAN.replace("15000", "1,5E+04"),
    "empty rows": "\n;;\n" + GERMAN.replace("\n", "\n;;\n \n"),
    "empty columns": "".join(f",{line},,\n" for line in PLAIN.splitlines()),
    "a separator after the data only": PLAIN.replace("0\n", "0,\n").replace("5\n", "5,\n"),
    "title and footnote": f"Prices, 2024;;\n\n{GERMAN}Source: us\n",
    "total": PLAIN + "Total,400,\n",
    "subtotals": PLAIN.replace("900\n", "900\nBonn Total,43,2100.25\n", 1) + "Summe,,9\nMax,4,5\n",
    "euros without a byte-order mark": PLAIN.replace("900", "900 €").replace("-0", "−0"),
    "unlabelled total": PLAIN + "26,400,136802\n",
    "repeated header": PLAIN.replace("900\n", "900\ngröße,age,price\n"),
    "index": "".join(f"{i - 1 if i else ''},{x}\n" for i, x in enumerate(PLAIN.splitlines())),
    "no target": PLAIN + "1,2,\n3,4,N/A\n",
}
NOTED = ["title and footnote", "total", "unlabelled total", "repeated header", "index", "no target"]


def lines(header, *rows):
    return "\n".join([header, *rows * 12, ""])


REFUSED = {
    lines("a;b", "1,234;2", "5,678;3"): "'1,234', in the column 'a', may have.*--decimal",
    lines("a;b", "1;2", "5.678;3"): "'5.678'.*--decimal",
    lines("a,b", '"1,234",2', "5,3"): "'1,234'.*--decimal",
    PLAIN + "1,5,2,3\n": "Row 26 has 4 cells, but most rows have 3.*decimal comma",
    PLAIN + "4,5\n": "Row 26 has 2 cells",
    lines("a,b", "1,5,2,5", "3,5,4,5"): "Row 1 has 2 cells, but most rows have 4.*decimal comma",
    "Author,Ann\n" + PLAIN: "Row 1 has 2 cells.*--skip-rows",
    "Author,Ann,\n" + PLAIN: "Row 1, read as the header, has no name for column 3.*--skip-rows 1",
    PLAIN + "1e999,3,4\n1,inf,4\n" * 9 + '"' + "x" * 200_000: "quote left open",
    lines("a,b", "1,$2", "3,€4"): "'b' cannot be read.*'€4'.*--target",
    lines("a,b", "1,x", "2,y"): "'b' cannot be read.*'x'.*--target",
    lines("a,a,b", "1,2,3", "4,5,6"): "the name 'a' twice",
    lines("town,2019,2020", "Ulm,1,2", "Bonn,3,4"): "names or a row of data.*--header",
    lines("0,1", "5,6", "7,8"): "names or a row of data",
    lines("a", "1", "2"): "--separator",
    lines("a,b", "1,2"): "at least 20 rows",
    lines("a,b,c", "1,2,2", "3,4,4"): "'b' is the target itself",
    lines("a,b", "1,2", "3,2"): "'b', hardly ever varies",
    lines("a,b", "1,2", "1,3"): "predict nothing",
    "a,b\n": "under two columns",
    "\ufeff\n \n": "empty",
    gzip.compress(np.random.default_rng(0).bytes(999), mtime=0): "unpack an archive.*--encoding",
    PLAIN.replace("ö", "o").replace("ß", "ss").encode("utf-16-le"): "--encoding",
}


class Read(Exception):
    """Stops the command when it is about to fit."""


@pytest.fixture
def read(tmp_path, monkeypatch):
    def stop(data, *arguments, **options):
        raise Read(data)

    def read(content, *flags):
        path = tmp_path / "table.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        with pytest.raises(Read) as stopped, warnings.catch_warnings():
            command.main([str(path), *flags])
        return stopped.value.args[0]

    monkeypatch.setattr(command, "run", stop)
    monkeypatch.setattr(command.torch, "set_num_threads", lambda count: None)
    return read


@pytest.mark.parametrize("name", SAME)
def test_every_way_of_saving_gives_the_same_table(read, name, capsys):
    data = read(SAME[name])
    assert_array_equal(np.c_[data.X, data.y], VALUES)
    assert (list(data.X), data.target) == (["größe", "age"], "price")
    if name in [*NOTED, "plain"]:
        assert ("Left out" in capsys.readouterr().err) == (name in NOTED)


@pytest.mark.parametrize(("content", "message"), REFUSED.items(), ids=range(len(REFUSED)))
def test_a_doubtful_file_is_refused_with_the_cause(read, content, message):
    with pytest.raises(SystemExit, match=f"table.csv: .*{message}"):
        read(content)


def test_flags_settle_the_doubts(read):
    doubtful = lines("a;b", "1;1,234", "2;5,678")
    assert read(doubtful, "--decimal", "comma").y[0] == 1.234
    assert read(doubtful, "--decimal", "point").y[0] == 1234
    assert read(doubtful, "--read-as", "b=decimal point").y[0] == 1234
    assert read(lines("0,1", "5,6", "7,8"), "--header").y[0] == 6
    assert read(lines("0,1", "5,6", "7,8"), "--no-header").y[0] == 1
    assert_array_equal(read("Author,Ann\n" + PLAIN, "--skip-rows", "1").y, VALUES[:, 2])
    data = read(PLAIN, "--drop", "price", "--target", " AGE")
    assert_array_equal(np.c_[data.X, data.y], VALUES[:, :2])
    russian = PLAIN.replace("größe", "рост").encode("cp1251")
    assert list(read(russian, "--encoding", "cp1251").X) == ["рост", "age"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--decimal point", "'price' has '1200,25', with a decimal comma. Check --decimal"),
        ("--target cost", r"no column 'cost' for --target.*'price'"),
        ("--drop price", "is the target, and is dropped"),
        ("--drop größe age", "No column is left"),
        ("--separator tab", "--separator"),
        ("--encoding klingon", "not text in klingon"),
        ("--read-as age=colour", "takes 'number'"),
    ],
)
def test_a_flag_that_does_not_fit_is_named(read, flags, message):
    with pytest.raises(SystemExit, match=message):
        read(GERMAN, *flags.split())


def test_one_column_shows_the_decimal_mark_of_the_others(read, capsys):
    assert read(lines("a;b", "1,5;1.234", "2;5.678")).y[0] == 1234
    assert read(lines("a;b", "1.5;1.234", "2;5.678")).y[0] == 1.234
    assert "'1.234', in the column 'b', is read with a decimal comma" in capsys.readouterr().err
    assert read(lines("a,b", '"1,2",1.234', "2,5.678")).y[0] == 1.234


def test_a_stray_quote_is_named(read, capsys):
    rows = [f"{i % 9},Ulm,{i % 7}" for i in range(40)]
    rows[5], rows[9] = '5,",5', '9,",2'
    read("\n".join(["a,town,y", *rows]))
    assert "Row 7 has a cell that runs over several lines" in capsys.readouterr().err


def test_a_recurring_label_is_no_total_and_a_lone_target_is_a_row(read):
    data = read(lines("brand,y", "Total,1", "Shell,2", ",3"))
    assert data.y.tolist() == [1, 2, 3] * 12


def test_a_file_without_a_header_keeps_its_first_row(read):
    data = read(GERMAN.split("\n", 1)[1])
    assert_array_equal(np.c_[data.X, data.y], VALUES)
    assert data.target == "3"


def test_text_dates_and_gaps_reach_the_models(read):
    data = read(lines("a,b,c,y", '"x; y|\nz",,14/03/2020,2', "O'Neil,?,15/03/2020,4", "x,1,,5"))
    assert data.X["a"][:3].tolist() == ["x; y| z", "O'Neil", "x"]
    assert_allclose(data.X["b"][:3], [np.nan, np.nan, 1])
    assert data.X["c"][:3].astype(str).tolist()[:2] == ["2020-03-14", "2020-03-15"]


def test_warnings_name_flags_and_the_files_rows(read, capsys):
    rows = [f"0{1 + i % 9}/0{1 + i % 4}/2020,{20 + i % 31},{i % 7}" for i in range(100)]
    rows[3], rows[50] = "01/01/2020,30,", "01/01/2020,999999999,1"
    data = read("\n".join(["A title", "sold,age,y", *rows]))
    notes = capsys.readouterr().err
    assert "--read-as 'sold=day first'" in notes
    assert "999999999 in row 53, which" in notes
    assert "TabularEncoder" not in notes
    assert data.X["age"].max() == 50
