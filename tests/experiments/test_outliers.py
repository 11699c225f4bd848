"""The outlier experiment's figures, its verdicts, and what it writes."""

import csv
import io
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import ShuffleSplit

from sklaplace import RGPRRegressor
from sklaplace.datasets import scaled_columns
from sklaplace.experiments import regression_outliers
from sklaplace.experiments.__main__ import main
from sklaplace.experiments._dataset import read_dataset
from sklaplace.experiments._trials import plan_trials
from sklaplace.model_selection import TailSplit

QUICK = {"quick": True, "verbose": False}


def make_table(n=150):
    """A target that is mostly a text column's doing."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"age": rng.uniform(20, 60, n).round(1), "bmi": rng.normal(25, 3, n).round(2)})
    X["smoker"] = rng.choice(["yes", "no"], n)
    y = 20 * (X["smoker"] == "yes") + 0.1 * X["age"] + rng.normal(size=n)
    return X, y.round(2).rename("cost")


@pytest.fixture(scope="module")
def report():
    return regression_outliers(*make_table(), **QUICK)


def figures(report, column):
    return report.table.pivot(index="method", columns="rows", values=column)


def test_a_text_column_is_learnt_and_the_claims_are_judged(report):
    assert figures(report, "rmse")["inliers"].max() < 2.5  # Without it, 10.
    assert list(report.verdicts.values()) == [[], []]
    assert report.readings["smoker"] == "categories"
    assert "Inliers' error bars grow by at most 5%: yes." in str(report)
    assert len(report.table) == 9 * 5


def test_far_away_error_bars_follow_the_input_kernel(report):
    points = 2000 * np.random.default_rng(0).standard_normal((1000, 4))
    input_term = np.sqrt(0.001 * np.mean(np.abs(points) ** 3, axis=1) / 3).mean()
    far = figures(report, "error_bar")["far away"]
    assert_allclose(far["SVGP-RGPR"], input_term, rtol=0.002)
    assert all(far[f"{base}-RGPR"] > max(far[base], input_term) for base in ("LLL", "KFL", "SWAG"))
    assert f"reach {input_term // 100 * 100:,.0f}: yes" in str(report)


@pytest.mark.parametrize("kind", ["tail", "spoilt cell"])
def test_the_defaults_figures_are_those_of_a_fit_by_hand(report, kind):
    X, y = make_table()
    train, test = next(ShuffleSplit(1, test_size=0.1, random_state=0).split(X))
    if kind == "tail":
        tail = next(TailSplit().split(X, y))[1]
        train, test = train[~np.isin(train, tail)], test[~np.isin(test, tail)]
        odd, truth = X.iloc[tail], y.iloc[tail]
    else:
        odd, truth = scaled_columns(X.iloc[test], factor=10), y.iloc[test]
    model = RGPRRegressor(random_state=0).fit(X.iloc[train], y.iloc[train])
    near, far = (model.predict_uncertainty(rows).epistemic ** 0.5 for rows in (X.iloc[test], odd))
    low, high = model.predict_interval(odd, 0.9).T
    expected = {
        "error_bar": far.mean(),
        "rmse": np.mean((model.predict(odd) - truth) ** 2) ** 0.5,
        "coverage": np.mean((low <= truth) & (truth <= high)),
        "auroc": roc_auc_score(np.r_[0 * near, 0 * far + 1], np.r_[near, far]),
    }
    for column, value in expected.items():
        assert_allclose(figures(report, column).loc["default", kind], value, rtol=1e-5)


def test_outliers_are_never_trained_on():
    trials = plan_trials(read_dataset(*make_table(), None, 10, 0), 0)
    assert [trial.kind for trial in trials] == ["inliers"] * 10 + ["tail"] * 4 + ["cluster"] * 5
    for trial in trials:
        assert_array_equal(np.sort(np.r_[trial.train, trial.test, trial.outliers]), range(150))


def test_the_container_and_the_spelling_change_nothing(report):
    X, y = make_table()
    X["bmi"] = X["bmi"].map("{:.2f} kg".format).str.replace(".", ",")
    other = regression_outliers(
        pl.from_pandas(X), pl.Series("cost", y.map("${:.2f}".format)), methods=["LLL"], **QUICK
    )
    same = report.table[report.table["method"].str.startswith("LLL")].reset_index(drop=True)
    pd.testing.assert_frame_equal(other.table, same)


def test_no_verdict_when_nothing_is_learnt():
    X, y = make_table()
    with pytest.warns(UserWarning, match="LLL predicted 'cost' no better than its mean"):
        report = regression_outliers(X[["bmi"]], y, methods=["LLL"], **QUICK)
    assert report.verdicts == {}
    assert "No verdict" in str(report)
    assert "yes" not in str(report)


@pytest.mark.thorough
@pytest.mark.parametrize("unit", [1e-3, 1e3])
def test_no_verdict_in_a_unit_that_dwarfs_or_drowns_the_kernel(unit):
    X, y = make_table()
    with pytest.warns(UserWarning, match="σ² = 0.001.*standardize_target=True"):
        assert not regression_outliers(X, unit * y, methods=["LLL"], **QUICK).verdicts
    scaled, plain = (
        regression_outliers(X, target, methods=["LLL"], standardize_target=True, **QUICK)
        for target in (unit * y, y)
    )
    assert len(scaled.verdicts) == 2
    pd.testing.assert_frame_equal(scaled.table, plain.table, rtol=1e-3)


def test_a_wild_target_does_not_set_the_unit():
    X, y = make_table()
    options = {"methods": ["LLL"], "standardize_target": True, **QUICK}
    with pytest.warns(UserWarning, match="99999 in row 149"):
        wild = regression_outliers(X, y.mask(y.index == 149, 99999), **options)
    pd.testing.assert_frame_equal(
        wild.table, regression_outliers(X[:149], y[:149], **options).table
    )


@pytest.mark.filterwarnings("ignore:No (tail|cluster) is held out")
def test_no_verdict_from_a_few_test_rows():
    with pytest.warns(UserWarning, match="4 test rows"):
        assert not regression_outliers(*make_table(40), methods=["LLL"], **QUICK).verdicts


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("größe", "größe"),
        ("007", "'007"),
        ("TRUE", "'TRUE"),
        ("Jan-24", "'Jan-24"),
        ("a;=1", "a;'=1"),
    ],
)
def test_names_stay_text_in_the_csv(report, tmp_path, name, written):
    replace(report, table=report.table.assign(target=name)).to_csv(tmp_path / "out.csv")
    assert set(pd.read_csv(tmp_path / "out.csv", dtype=str)["target"]) == {written}


def test_a_table_of_categories_has_no_tail_and_no_spoilt_cell():
    X, y = make_table()
    with pytest.warns(UserWarning, match="No (tail|cluster) is held out"):
        report = regression_outliers(X[["smoker"]], y, methods=["LLL", "default"], **QUICK)
    assert set(report.table["rows"]) == {"inliers", "far away"}
    assert "Tail" not in str(report)


def test_a_named_set_has_the_papers_figures(data_home):
    report = regression_outliers("concrete", methods="LLL", **QUICK)
    assert figures(report, "paper_error_bar").loc["LLL", "far away"] == 580.616
    assert figures(report, "rmse").loc["LLL", "inliers"] < 8


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": None}, "pass y"),
        ({"y": "cost"}, "pass y"),
        ({"y": np.ones((150, 2))}, "one target, but y has 2"),
        ({"y": range(149)}, "X has 150 rows, but y has 149"),
        ({"y": ["a", "b"] * 75}, "cannot be read as 'number'"),
        ({"y": pd.date_range("2020", periods=150)}, "cannot be read as 'number'"),
        ({"y": [np.inf, 1] * 75}, "inf"),
        ({"X": "concrete"}, "takes neither y nor read_as"),
        ({"X": "cement", "y": None}, "'concrete'"),
        ({"methods": ["BNN"]}, "'LLL'"),
        ({"methods": []}, "empty"),
        ({"n_trials": 0}, "n_trials"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        regression_outliers(**dict(zip("Xy", make_table(), strict=True)) | change)


def test_the_command_writes_names_as_text(tmp_path, monkeypatch, capsys, report):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("torch.set_num_threads", lambda count: None)
    X, y = make_table()
    X.assign(**{"=1+$\\x$": y}).to_csv("@007.csv", index=False)
    main(["@007.csv", "--quick", "--methods", "LLL", "--csv", "out.csv", "--plot", "out.png"])
    printed = capsys.readouterr()
    assert "smoker: categories" in printed.out
    assert "0/3" in printed.err
    with open("out.csv", encoding="utf-8-sig", newline="") as file:
        first = next(csv.DictReader(file))
    assert (first["data"], first["target"]) == ("'@007.csv", "'=1+$\\x$")
    assert_allclose(float(first["error_bar"]), report.table["error_bar"][0], rtol=1e-5)
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_the_plot_shows_the_table(report):
    for ax, column in zip(report.plot().axes, ["error_bar", "coverage", "auroc"], strict=True):
        tail = next(line for line in ax.lines if line.get_label() == "tail")
        assert_array_equal(tail.get_xdata(), report.table.query("rows == 'tail'")[column])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "own.csv: This is neither a file nor one of boston"),
        ("--csv ./own.csv", "would overwrite"),
        ("--csv nowhere/out.csv", "a folder that exists"),
        ("--plot out.doc", "must end in .png"),
    ],
)
def test_the_command_checks_its_files_before_it_fits(tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message):
        main(["own.csv", *flags.split()])


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_the_command_runs_where_the_output_has_no_greek(encoding, tmp_path, monkeypatch):
    output = io.TextIOWrapper(io.BytesIO(), encoding, write_through=True)
    monkeypatch.setattr(sys, "stdout", output)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="0"):
        main(["--help"])
    assert b"give sigma" in output.buffer.getvalue()
    values = np.random.default_rng(0).normal(size=(80, 3))
    pd.DataFrame(values, columns=["a", "b", "цена"]).to_csv("own.csv", index=False)
    main(["own.csv", "--quick", "--methods", "LLL", "--csv", "out.csv"])
    assert rb"Predicting '\u0446\u0435\u043d\u0430'" in output.buffer.getvalue()
    assert len(pd.read_csv("out.csv"))


@pytest.mark.thorough
def test_without_the_extra_the_package_imports_and_the_command_names_it():
    code = "import runpy, sys; sys.modules['pandas'] = None; import sklaplace; "
    code += "runpy.run_module('sklaplace.experiments', run_name='__main__')"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 1
    assert "sklaplace[experiments]" in done.stderr
    assert "Traceback" not in done.stderr
