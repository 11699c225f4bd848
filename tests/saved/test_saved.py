"""Models saved by every release open, predict what they did, and can be carried on from."""

import gzip
import json
import pickle
import pickletools
import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from skorch.exceptions import DeviceWarning

import sklaplace
from sklaplace._saving.plain import FORMAT_VERSION
from sklaplace._saving.tags import BY_TAG
from tests.saved import make
from tests.saved.results import description, is_numeric

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")

HERE = Path(__file__).parent
SAVED = sorted(f"{path.parent.name}/{path.stem}" for path in HERE.glob("format*/*.txt"))
#: Ends the name of a case that was saved as if all its tensors were on ``cuda:99``.
FROM_A_GPU = "_from_a_gpu"


def case_of(name):
    return make.CASES[
        name.partition("/")[2].removesuffix(FROM_A_GPU).removesuffix(make.FROM_FORMAT_2)
    ]


def load(name):
    if not name.endswith(FROM_A_GPU):
        return make.load(HERE / f"{name}.pickle.gz")
    with pytest.warns(DeviceWarning, match="fitted on cuda:99"):
        return make.load(HERE / f"{name}.pickle.gz")


def record(name):
    return json.loads((HERE / f"{name}.json").read_text())


def assert_same(results, expected, **tolerance):
    """Later releases may add attributes and parameters, but lose none."""
    assert results.keys() >= expected.keys()
    for key, value in expected.items():
        if key.endswith(".get_params()"):
            assert set(results[key]) >= set(value), key
        elif is_numeric(value):
            assert np.shape(results[key]) == np.shape(value), key
            assert_allclose(results[key], value, err_msg=key, **tolerance)
        else:
            assert results[key] == value, key


@pytest.mark.parametrize("name", SAVED)
def test_a_saved_model_predicts_the_same_also_when_saved_again(name):
    model, case = load(name), case_of(name)
    twin = pickle.loads(pickle.dumps(model))
    result = case.answer(model)
    if case.ask is not make.after_fitting:  # What a new fit gives may change.
        assert_allclose(result, np.loadtxt(HERE / f"{name}.txt"), rtol=1e-4, atol=1e-7)
    assert_array_equal(case.answer(twin), result)


@pytest.mark.parametrize("name", SAVED)
def test_a_saved_model_has_the_same_attributes_and_parameters(name):
    model = load(name)
    for loaded in (model, pickle.loads(pickle.dumps(model))):
        assert_same(description(loaded), record(name)["description"], rtol=1e-10)


@pytest.mark.parametrize(
    ("name", "step"), [(name, step) for name in SAVED for step in case_of(name).then]
)
def test_a_saved_model_carries_on(name, step):
    results, recorded = step(load(name), case_of(name)), record(name)[step.__name__]
    sizes_noise = step is make.partial_fit and hasattr(load(name), "noise_")
    if sizes_noise or step in (make.rgpr_over_it, make.partial_fit_with_validation):
        # These tune anew, which a release may do otherwise.
        for key, value in recorded.items():
            assert np.shape(results[key]) == np.shape(value), key
            assert np.isfinite(results[key]).all(), key
        twin = pickle.loads(pickle.dumps(load(name)))
        recorded = step(twin, case_of(name))
    assert_same(results, recorded, rtol=1e-4, atol=1e-7)


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:The net holds a module instance")
@pytest.mark.parametrize("name", [name for name in SAVED if case_of(name).fit is not make.leave])
def test_a_clone_of_a_saved_model_fits(name):
    case = case_of(name)
    model = clone(load(name))
    if name == f"format2/heteroscedastic_builtin{FROM_A_GPU}":  # A built-in net keeps its setting.
        with pytest.raises(ValueError, match="'cuda:99' is not available"):
            case.fit(model, case)
        model.set_params(estimator__device="cpu")
    assert np.isfinite(case.answer(case.fit(model, case))).all()


@pytest.mark.parametrize("name", [name for name in SAVED if name != "format1/results"])
def test_a_pickle_names_no_private_module(name):
    assert not re.findall(rb"sklaplace[.\w]*\._[.\w]+", pickle.dumps(load(name)))


def test_the_present_format_has_every_case_and_estimator():
    names = [f"format{FORMAT_VERSION}/{name}" for name in make.CASES.keys() - make.FORMAT_1_ONLY]
    assert not set(names) - set(SAVED), "Run python -m tests.saved.make."
    saved = {record(name)["description"].get("model") for name in names}
    assert saved >= {name for name in sklaplace.__all__ if hasattr(getattr(sklaplace, name), "fit")}


def test_every_tag_of_the_present_format_is_in_a_saved_model():
    """A tag that no saved model holds could change unnoticed."""
    found = set()
    for path in HERE.glob(f"format{FORMAT_VERSION}/*.pickle.gz"):
        steps = pickletools.genops(gzip.decompress(path.read_bytes()))
        found |= {value for _, value, _ in steps if isinstance(value, str)}
    private = {tag for tag in BY_TAG if not tag.startswith("sklaplace.")}
    forms = {"tensor", "device", "dtype", "net", "net_around_our_module"}
    only_format_1 = {"format1.restore", "uncertainty"}
    assert (private | forms) - found == only_format_1


@pytest.mark.parametrize("name", ["rgpr_regressor_raw", "svgp_regressor_raw", "swag_builtin"])
def test_a_released_model_gains_joint_results_and_explanations(name):
    model, X = load(f"format1/{name}"), case_of(f"format1/{name}").examples(seed=1)[0][:4]
    variance = np.einsum("iik->ik", model.predict(X, return_cov=True)[1])
    assert_allclose(variance, model.predict(X, return_std=True)[1] ** 2)
    assert_allclose(model.sample_latent(X, 4000, 0).var(0), model.predict_latent(X)[1], rtol=0.12)
    assert_allclose(model.explain_uncertainty(X).sum(1), 1)
