"""Other libraries' containers are read as they mean, or refused with the remedy."""

import datetime
from decimal import Decimal

import narwhals as nw
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from skorch.helper import SliceDataset
from torch.utils.data import TensorDataset

import sklaplace as sl
from sklaplace import metrics, scorers
from sklaplace.model_selection import ClusterSplit
from tests.support import everything, frozen_net, make_data, make_net, quick_builtin

X, CODES = make_data()
TARGETS = make_data("one_target")[1]
FRAME = pd.DataFrame(X, columns=list("abcd"))
HOLDERS = {
    "array": lambda table: table["y"].chunk(0),
    "chunked": lambda table: table["y"],
    "table": lambda table: table,
    "batch": lambda table: table.to_batches()[0],
    "pandas": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype)["y"],
    "pandas frame": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "narwhals": lambda table: nw.from_native(table)["y"],
}


def with_a_null(values):
    column = pa.array(values, mask=np.arange(len(values)) == 7).dictionary_encode()
    return pa.table({"y": column})


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("labels", [np.array(list("xyz"))[CODES], CODES + 1], ids=["text", "ints"])
def test_a_null_in_a_dictionary_column_is_missing(holder, labels, trainings):
    y, missing = HOLDERS[holder](with_a_null(labels)), "missing .* in row 7"
    model = sl.MAPClassifier(make_net())
    for call in (
        lambda: model.fit(X, y),
        lambda: model.fit(X, labels, X_val=X, y_val=y),
        lambda: model.fit(X, labels, groups=y),
        lambda: quick_builtin(True).fit(X, y),
        lambda: sl.NoveltyDetector(make_net()).fit(X, y),
        lambda: list(ClusterSplit().split(X, y)),
    ):
        with pytest.raises(ValueError, match=missing):
            call()
    assert not trainings
    with pytest.raises(ValueError, match=missing):
        model.fit(X, labels).score(X, y)
    with pytest.raises(ValueError, match="missing label"):
        scorers.neg_nll(model, X, y)


def test_null_labels_from_parquet(tmp_path):
    pq.write_table(with_a_null(np.array(list("xyz"))[CODES]), tmp_path / "labels.parquet")
    with pytest.raises(ValueError, match=r"missing .* in row 7"):
        sl.MAPClassifier(make_net()).fit(X, pq.read_table(tmp_path / "labels.parquet")["y"])


def test_a_null_among_other_numbers_is_missing():
    column, model = with_a_null(CODES + 1.0)["y"], sl.MAPRegressor(make_net("one_target"))
    table = pa.Table.from_pandas(FRAME).set_column(2, "c", column)
    with pytest.raises(ValueError, match=r"missing .* in row 7"):
        model.fit(X, column)
    with pytest.raises(ValueError, match="sample_weight holds NaN"):
        model.fit(X, TARGETS, column)
    with pytest.raises(ValueError, match=r"Column 'c' of X contains NaN, first in row 7"):
        model.fit(table, TARGETS)
    with pytest.raises(ValueError, match="NaN or infinity, first in row 7"):
        metrics.gaussian_nll(column, TARGETS, 1.0)


@pytest.mark.parametrize("net", [make_net(), quick_builtin(True)], ids=["own", "builtin"])
@pytest.mark.parametrize(
    "convert",
    [pa.RecordBatch.from_pandas, nw.from_native, lambda t: nw.from_native(pl.DataFrame(t))],
)
def test_record_batches_and_narwhals_frames_keep_their_names(convert, net):
    weights = np.arange(len(X)) > 1
    expected = sl.LaplaceClassifier(net).fit(FRAME, CODES, weights)
    found = clone(expected).fit(convert(FRAME), CODES, weights)
    assert found.feature_names_in_.tolist() == list("abcd")
    assert_allclose(everything(found, convert(FRAME)), everything(expected, FRAME))
    with pytest.raises(ValueError, match="same order"):
        found.predict(convert(FRAME[list("bacd")]))
    assert_array_equal(
        sl.TabularEncoder().fit_transform(convert(FRAME)), sl.TabularEncoder().fit_transform(FRAME)
    )


@pytest.mark.parametrize(
    ("lazy", "method"),
    [
        (pl.DataFrame(FRAME).lazy(), "collect"),
        (nw.from_native(pl.DataFrame(FRAME).lazy()), "collect"),
        (pa.Table.from_pandas(FRAME).to_reader(), "read_all"),
    ],
)
def test_a_query_that_has_not_run_is_refused(lazy, method):
    model = sl.MAPClassifier(make_net()).fit(FRAME, CODES)
    for call in (
        lambda: clone(model).fit(lazy, CODES),
        lambda: clone(model).fit(FRAME, lazy),
        lambda: model.predict(lazy),
        lambda: model.sample_latent(lazy),
        lambda: quick_builtin(True).fit(lazy, CODES),
        lambda: sl.TabularEncoder().fit(lazy),
        lambda: sl.NoveltyDetector().fit(lazy),
    ):
        with pytest.raises(TypeError, match=rf"Call its {method}\(\) once"):
            call()


def test_a_slice_dataset_is_its_rows():
    dataset = TensorDataset(torch.tensor(X), torch.tensor(TARGETS))
    rows, targets = SliceDataset(dataset), SliceDataset(dataset, idx=1)
    expected = sl.RGPRRegressor(make_net("one_target")).fit(X, TARGETS)
    found = clone(expected).fit(rows, targets)
    assert_allclose(everything(found, rows), everything(expected, X))
    assert_allclose(found.predict_distribution(rows).std(), expected.predict_distribution(X).std())
    assert found.score(rows, targets) == expected.score(X, TARGETS)


@pytest.mark.parametrize("argument", ["return_std", "return_cov"])
def test_a_frozen_regressor_in_a_routed_pipeline_gives_its_deviation(argument):
    model = sl.LaplaceRegressor(make_net("one_target")).fit(X, TARGETS)
    with config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(FunctionTransformer(), FrozenEstimator(model)).fit(X, TARGETS)
        found = pipeline.predict(X, **{argument: True})
        assert vars(clone(model)).keys() == model.get_params(deep=False).keys()
        model.set_predict_request(**{argument: "spread"})
        assert_array_equal(pipeline.predict(X, spread=True)[1], found[1])
    assert_array_equal(found[1], model.predict(X, **{argument: True})[1])


SECONDS = (100 + 20 * TARGETS).round()
SPANS = SECONDS.astype("m8[s]")
DATES = np.datetime64("1970-01-01", "s") + SPANS


@pytest.mark.parametrize(
    ("y", "other"),
    [
        (SPANS.astype("m8[ns]"), SPANS.astype("m8[us]")),
        (pd.Series(SPANS.astype("m8[ns]")), pl.Series(SPANS.astype("m8[ms]"))),
        (pa.array(SPANS.astype("m8[ns]")), [datetime.timedelta(seconds=s) for s in SECONDS]),
        (pd.Series(DATES.astype("M8[ns]")), pd.Series(DATES).dt.tz_localize("UTC")),
    ],
)
def test_durations_and_dates_are_read_in_the_unit_of_fit(y, other):
    model, ticks = sl.LaplaceRegressor(quick_builtin(False)), 1e9 * SECONDS
    expected = clone(model).fit(X, ticks, X_val=X + 0.1, y_val=ticks)
    found = clone(model).fit(X, y, X_val=X + 0.1, y_val=other)
    assert_allclose(found.predict(X, True), expected.predict(X, True))
    assert found.score(X, other) == found.net_.score(X, other) == expected.score(X, ticks)
    assert scorers.neg_nll(found, X, other) == scorers.neg_nll(expected, X, ticks)
    assert_allclose(
        found.predict_distribution(X).cdf(other), expected.predict_distribution(X).cdf(ticks)
    )

    again = sl.LaplaceRegressor(FrozenEstimator(found.net_), prior_precision="marglik")
    whole = clone(again).fit(X, ticks).partial_fit(X, ticks)
    assert_allclose(again.fit(X, other).partial_fit(X, other).noise_, whole.noise_)
    assert_allclose(
        sl.RGPRRegressor(FrozenEstimator(found)).fit(X, other).score(X, other), found.score(X, y)
    )


def test_a_new_fit_takes_a_new_unit():
    model = sl.DeepEnsembleRegressor(quick_builtin(False), n_estimators=2)
    model.fit(X, SPANS.astype("m8[ms]")).fit(X, SPANS)
    assert model.score(X, SPANS.astype("m8[us]")) == model.score(X, SECONDS) > 0.3


@pytest.mark.filterwarnings("ignore:The frozen net's outputs follow y")
def test_durations_after_plain_numbers_are_refused():
    model = sl.MAPRegressor(frozen_net("one_target", X, TARGETS))
    with pytest.raises(ValueError, match=r"y_val has the dtype timedelta64\[s\].*plain numbers"):
        model.fit(X, SECONDS, X_val=X, y_val=SPANS)
    with pytest.raises(ValueError, match=r"dtype datetime64\[s\].* were timedelta64\[s\]"):
        model.fit(X, SPANS).score(X, DATES)


def test_a_builtin_net_by_itself_keeps_its_unit():
    net = quick_builtin(False).fit(X, SPANS.astype("m8[ms]"))
    assert net.score(X, SPANS) == net.score(X, 1000 * SECONDS) > 0.3
    assert sl.MAPRegressor(FrozenEstimator(net)).fit(X, SPANS).noise_ < 1000 * SECONDS.std()


def test_the_encoder_reads_targets_as_the_estimators_do():
    table = FRAME.assign(kind=[f"k{i % 20}" for i in SECONDS.argsort().argsort() // 3])
    encoder = sl.TabularEncoder(max_categories=3)
    expected = encoder.fit_transform(table, SECONDS)
    for y in (SPANS, [Decimal(second) for second in SECONDS]):
        assert_allclose(encoder.fit_transform(table, y), expected, atol=1e-9)
    with pytest.raises(ValueError, match=r"missing .* in row 7"):
        encoder.fit(table, with_a_null(CODES)["y"])
