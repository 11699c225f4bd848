"""Outliers from a dict of inputs: those of the same numbers in one array, and still valid."""

from collections import UserDict
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from skorch.helper import SliceDict

from sklaplace.datasets import (
    far_away,
    permuted_columns,
    scaled_columns,
    smoothed_noise,
    uniform_noise,
)
from tests.datasets.test_outliers import NUMERIC, TABULAR

rng = np.random.default_rng(0)
MASK = np.arange(4) < rng.integers(1, 5, (50, 1))
TEXT = {"tokens": (MASK * rng.integers(1, 30, (50, 4))).astype(np.int32), "mask": MASK * 1}
INPUTS = {"age": rng.normal(40, 9, 50), **TEXT, "grid": rng.normal(size=(50, 2, 3))}
REAL = [0, *range(9, 15)]


def joined(inputs):
    return np.hstack([np.asarray(part).reshape(len(part), -1) for part in inputs.values()])


@pytest.mark.parametrize("mask", [np.int64, np.float32, bool])
@pytest.mark.parametrize("generator", TABULAR)
def test_real_inputs_change_as_in_an_array_and_masks_never_do(generator, mask):
    inputs = INPUTS | {"mask": MASK.astype(mask)}
    before = joined(inputs)
    made = generator(inputs, n_samples=70)
    columns = REAL if generator in NUMERIC else [*REAL, 1, 2, 3, 4]
    assert_allclose(joined(made), generator(before, columns=columns, n_samples=70))
    assert_array_equal(joined(inputs), before)
    for name, part in inputs.items():
        assert (made[name].shape, made[name].dtype) == ((70, *part.shape[1:]), part.dtype)


@pytest.mark.parametrize("generator", [*TABULAR, smoothed_noise])
@pytest.mark.parametrize(("given", "kind"), [(dict, dict), (UserDict, dict), (SliceDict,) * 2])
def test_tensors_and_slice_dicts_come_back(generator, given, kind):
    tensors = {name: torch.tensor(part) for name, part in INPUTS.items()}
    tensors["grid"].requires_grad_()
    made = generator(given(**tensors))
    assert type(made) is kind
    for name, expected in generator(INPUTS).items():
        assert made[name].dtype == tensors[name].dtype
        assert_array_equal(made[name].detach(), expected)


@pytest.mark.parametrize("generator", TABULAR)
def test_lists_series_frames_and_sparse_matrices_in_a_dict(generator):
    numbers = rng.normal(size=(50, 2))
    expected = joined(generator({"age": INPUTS["age"], "x": numbers}))
    for age in (INPUTS["age"].tolist(), pd.Series(INPUTS["age"], index=range(50, 0, -1))):
        for x in (pd.DataFrame(numbers, columns=[1, 0]), pl.DataFrame(numbers)):
            made = generator({"age": age, "x": x})
            assert type(made["x"]) is type(x)
            assert_allclose(joined(made), expected)
    made = generator({"age": INPUTS["age"], "x": sparse.csr_array(numbers)})
    assert_allclose(made["x"].toarray(), expected[:, 1:])


def test_the_integer_columns_of_a_frame_are_kept():
    frame = pd.DataFrame({"code": TEXT["tokens"][:, 0], "age": INPUTS["age"]})
    made = far_away({"frame": frame})["frame"]
    pd.testing.assert_series_equal(made["code"], frame["code"])
    assert_allclose(made["age"], far_away(frame[["age"]])["age"])


@pytest.mark.parametrize("generator", TABULAR)
def test_columns_names_inputs_or_their_columns(generator):
    made = generator(INPUTS, columns=["age", ("grid", -1)])
    assert_allclose(joined(made), generator(joined(INPUTS), columns=[0, 14]))


def test_random_tokens_are_in_the_vocabulary():
    made = uniform_noise(TEXT, columns="tokens", n_samples=2000)
    assert made["tokens"].dtype == np.int32
    assert_array_equal(np.unique(made["tokens"]), np.arange(TEXT["tokens"].max() + 1))
    assert_array_equal(np.unique(made["mask"], axis=0), np.unique(TEXT["mask"], axis=0))


def test_named_counts_outgrow_their_dtype_without_wrapping():
    counts = np.array([3, 200], dtype=np.uint8)
    assert scaled_columns({"n": counts}, columns=["n"])["n"].tolist() == [300, 20_000]


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_only_the_images_become_noise(dtype):
    images = rng.integers(0, 256, (50, 1, 6, 5)).astype(dtype)
    boxes, holes = rng.integers(0, 9, (50, 3, 4)), (images > 99).astype(dtype)
    others = {"age": INPUTS["age"], "boxes": boxes, "holes": holes}
    flat = partial(smoothed_noise, image_shape=(1, 6, 5))
    for generator, given in ((smoothed_noise, images), (flat, images.reshape(50, -1))):
        made = generator({**others, "pixels": given})
        assert made["pixels"].dtype == dtype
        assert_allclose(made.pop("pixels"), generator(given), atol=0.5 * (dtype == np.uint8))
        assert_array_equal(joined(made), joined(others))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: far_away({}), "one length"),
        (lambda: far_away(INPUTS | {"age": [1.5]}), "one length"),
        (lambda: far_away(TEXT), "no floating-point input.*permuted_columns"),
        (lambda: permuted_columns({"mask": MASK}), "only zeros and ones"),
        (lambda: far_away(INPUTS, columns=[0]), r"holds 0, but X has the inputs \['age'"),
        (lambda: far_away(INPUTS, columns=[("grid", 6)]), "holds 6"),
        (lambda: far_away(INPUTS, columns=[]), "columns is empty"),
        (lambda: far_away({"mask": MASK}, columns=["mask"]), r"X\['mask'\].*not numeric"),
        (lambda: smoothed_noise(TEXT), "No input of X holds"),
    ],
)
def test_errors_say_what_to_pass(call, message):
    with pytest.raises(ValueError, match=message):
        call()
