"""The saved form: its version, and its independence of the GPU."""

import copy
import io
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_array_equal
from sklearn.frozen import FrozenEstimator
from skorch import NeuralNet
from skorch.exceptions import DeviceWarning
from torch import nn

from sklaplace import (
    LaplaceClassifier,
    LaplaceRegressor,
    MAPClassifier,
    NoveltyDetector,
    RGPRClassifier,
    RGPRRegressor,
    TabularEncoder,
)
from sklaplace._saving import plain as saving
from sklaplace._saving.tags import TAGS
from tests.saved.make import load
from tests.support import MLP, everything, frozen_net, make_data, make_net, quick_builtin
from tests.test_every_estimator import KINDS, make, task_of


class OnlyLater:
    pass


@pytest.mark.parametrize("make", [LaplaceClassifier, TabularEncoder, lambda: quick_builtin(True)])
def test_a_newer_format_is_refused_before_its_classes_are_looked_for(make, monkeypatch):
    model = make()
    model.part_ = OnlyLater()
    with monkeypatch.context() as patch:
        patch.setitem(TAGS, OnlyLater, "of_a_later_release")
        patch.setattr(saving, "FORMAT_VERSION", saving.FORMAT_VERSION + 1)
        saved = pickle.dumps(model)
    with pytest.raises(ValueError, match="Upgrade sklaplace"):
        pickle.loads(saved)


@pytest.mark.parametrize("task", ["multiclass", "one_target"])
def test_a_model_from_a_gpu_that_is_gone_predicts_on_the_cpu(task, monkeypatch):
    X, y = make_data(task)
    model = (
        RGPRClassifier(make_net()) if task == "multiclass" else RGPRRegressor(quick_builtin(False))
    )
    expected, bare = everything(model.fit(X, y), X), []

    class Inspector(pickle.Pickler):
        def persistent_id(self, item):
            bare.extend([item] * isinstance(item, torch.Tensor | torch.device))
            return 0 if isinstance(item, nn.Module | NeuralNet) else None

    with monkeypatch.context() as patch:  # Every tensor passes for one on a GPU.
        patch.setattr(saving, "_gpu_name", lambda device: "cuda:99")
        Inspector(io.BytesIO()).dump(model)
        saved = pickle.dumps(model)
    assert not bare
    with pytest.warns(DeviceWarning, match="fitted on cuda:99"):
        loaded = pickle.loads(saved)
    assert_array_equal(everything(loaded, X), expected)
    assert_array_equal(everything(model, X), expected)


@pytest.mark.thorough
@pytest.mark.parametrize("name", [*KINDS, "NoveltyDetector"])
def test_a_builtin_model_survives_skops(name):
    skops = pytest.importorskip("skops.io")
    X, y = make_data(task_of(name) if name in KINDS else "multiclass")
    table = pd.DataFrame(X).assign(kind=np.where(X[:, 0] > 0, "a", "b")).rename(columns=str)
    model = make(name, True) if name in KINDS else NoveltyDetector(false_alarm_rate=0.2)
    saved = skops.dumps(model.fit(table, y))
    types = skops.get_untrusted_types(data=saved)
    assert [kind for kind in types if not kind.startswith(("skorch.", "torch."))] == [
        f"sklaplace.{name}"
    ]
    assert len(types) == 1 or name == "DUQClassifier"
    assert_array_equal(everything(skops.loads(saved, types), table), everything(model, table))


@pytest.mark.parametrize("class_weight", [{True: 5}, {False: 0.5, np.True_: 2}])
def test_a_dicts_keys_survive_skops(class_weight):
    skops = pytest.importorskip("skops.io")
    X, y = make_data("binary")
    model = MAPClassifier(quick_builtin(True), class_weight=class_weight).fit(X, y > 0)
    saved = skops.dumps(model)
    loaded = skops.loads(saved, skops.get_untrusted_types(data=saved))
    assert repr(loaded.class_weight) == repr(class_weight)
    assert_array_equal(loaded.fit(X, y > 0).predict_proba(X), model.predict_proba(X))


def test_a_posterior_that_is_held_twice_is_stored_once():
    model = RGPRRegressor().fit(*make_data("one_target", 300))
    assert len(pickle.dumps(model)) < 1.05 * len(pickle.dumps(model.estimator_))
    loaded = pickle.loads(pickle.dumps(model))
    assert loaded._model.posterior.base is loaded.estimator_._model.posterior
    assert loaded.net_ is loaded.estimator_.net_


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int64, torch.bool])
def test_a_tensor_keeps_its_values_its_type_and_its_layout(dtype):
    holder = TabularEncoder()
    holder.part_ = torch.arange(24).reshape(2, 3, 4).to(dtype).permute(1, 2, 0)
    found = pickle.loads(pickle.dumps(holder)).part_
    torch.testing.assert_close(found, holder.part_, rtol=0, atol=0, check_stride=True)


def test_models_that_share_a_base_store_it_once():
    X, y = make_data("one_target", 300)
    base = FrozenEstimator(LaplaceRegressor().fit(X, y))
    models = [RGPRRegressor(base, kernel_variance=value).fit(X, y) for value in (0.1, 1, 10)]
    assert len(pickle.dumps(models)) < 1.1 * len(pickle.dumps(base))


class Subclass(LaplaceRegressor):
    pass


def test_a_subclass_inside_another_estimator_carries_on_after_loading():
    X, y = make_data("one_target", 400)
    model = RGPRRegressor(Subclass(FrozenEstimator(quick_builtin(False).fit(X, y))))
    model.partial_fit(X[:200], y[:200]).owner = {"model": model}
    loaded = pickle.loads(pickle.dumps(model))
    assert loaded.owner["model"] is loaded
    found, expected = (everything(m.partial_fit(X[200:], y[200:]), X) for m in (loaded, model))
    assert_array_equal(found, expected)


def test_a_format_1_subclass_keeps_attributes_of_its_own(monkeypatch):
    set_state, own = saving.Saved.__setstate__, {"_features": 1, "_calibration": 2}
    monkeypatch.setattr(saving.Saved, "__setstate__", lambda m, state: set_state(m, state | own))
    model = load(Path(__file__).parents[1] / "saved/format1/laplace_regressor.pickle.gz")
    assert own.items() <= vars(model).items()
    assert np.isfinite(model.predict_interval(make_data()[0])).all()


def test_duqs_net_trains_on_after_loading():
    X, y = make_data()
    net = pickle.loads(pickle.dumps(make("DUQClassifier").fit(X, y))).net_
    assert all(state["step"] == 3 for state in net.optimizer_.state.values())
    assert len(net.optimizer_.state) == 7
    before = net.module_.projection.weight.clone()
    assert len(net.partial_fit(X, y).history) == 6
    assert not torch.equal(net.module_.projection.weight, before)


class Pausing(MLP):
    """Keeps an activation on itself, and can be held up in the middle of a pass."""

    entered = None

    def forward(self, x):
        self.hidden = self.first(x)
        if self.entered is not None and not self.entered.is_set():
            self.entered.set()
            threading.Event().wait(0.2)
        return self.last(self.hidden.tanh())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_model_may_be_saved_while_it_predicts(duplicate, monkeypatch):
    X, y = make_data()
    model = LaplaceClassifier(frozen_net("multiclass", X, y, Pausing)).fit(X, y)
    monkeypatch.setattr(Pausing, "entered", threading.Event())
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(model.predict_proba, X)
        assert Pausing.entered.wait(30)
        twin = duplicate(model)
    assert not any(part._forward_hooks for part in twin._model.trained.network.module.modules())
    assert_array_equal(twin.predict_proba(X), running.result())
