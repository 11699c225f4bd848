"""A hit must give what training would have given, and anything that matters must miss."""

import collections
import functools
import os
import subprocess
import sys
import threading
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_array_equal
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline
from skorch.callbacks import Callback, Checkpoint, EarlyStopping, GradientNormClipping, LRScheduler

from sklaplace import ICLAClassifier, LaplaceClassifier, RGPRClassifier
from sklaplace._training.cache import ProcessCache, open_cache
from sklaplace._training.fingerprint import digest
from tests.support import MLP, make_data, make_net

X, y = make_data()

NOTEBOOK = """
RATE = {rate}
CALLS = []
def activation(x):
    return x.{function}()
class Module(MLP):
    gain = {gain}
    def forward(self, x):
        CALLS.append(1)
        if self.training:  # None of this shows in the outputs of a fresh module.
            x = torch.nn.functional.dropout(activation(x) * self.gain + {constant}, RATE)
        return super().forward(x)
"""


def notebook_net(rate=0.1, function="tanh", gain=1, constant=0):
    space = {"__name__": "__main__", "MLP": MLP, "torch": torch}
    exec(NOTEBOOK.format(rate=rate, function=function, gain=gain, constant=constant), space)
    return make_net(module=space["Module"])


def probabilities(net, rows=X, labels=y, weights=None, **options):
    return LaplaceClassifier(net, **options).fit(rows, labels, weights).predict_proba(X)


@pytest.fixture(params=["search", "disk"])
def memory(request, tmp_path):
    if request.param == "disk":
        return tmp_path
    request.getfixturevalue("one_search")
    return "auto"


@pytest.mark.thorough
def test_all_post_hoc_settings_share_one_training(trainings, memory):
    net = make_net(callbacks=[LRScheduler("StepLR", step_size=3), GradientNormClipping(1.0)])
    models = [
        LaplaceClassifier(net),
        LaplaceClassifier(net, prior_precision="nll", link="mc", n_mc_samples=16),
        LaplaceClassifier(net, prior_precision="nll", link="probit"),
        LaplaceClassifier(net, curvature="ef"),
        LaplaceClassifier(net, subset_of_weights="last_layer"),
        LaplaceClassifier(net, hessian_structure="diag", prior_precision="marglik"),
        ICLAClassifier(net, prior_precision="nll"),
        RGPRClassifier(net),
        RGPRClassifier(net, layers=["act2"], prior_precision=3.0),
    ]
    fits = [{}, {"X_val": X[:20], "y_val": y[:20]}, {"X_val": X[20:], "y_val": y[20:]}]

    def run(memory):
        return [
            m.set_params(memory=memory).fit(X, y, **f).predict_proba(X)
            for m in models
            for f in fits
        ]

    cached = run(memory)
    assert len(trainings) == 1
    assert_array_equal(cached, run(None))


@pytest.mark.parametrize("edit", [{"rate": 0.5}, {"function": "sin"}, {"gain": 2}, {"constant": 1}])
def test_edited_code_is_trained_again(edit, trainings, tmp_path):
    memory = tmp_path
    original = probabilities(notebook_net(), memory=memory)
    assert_array_equal(probabilities(notebook_net(), memory=memory), original)
    assert len(trainings) == 1
    edited = probabilities(notebook_net(**edit), memory=memory)
    assert len(trainings) == 2
    assert_array_equal(edited, probabilities(notebook_net(**edit), memory=None))


def test_a_counter_that_training_moves_is_no_edit(trainings, one_search):
    net = notebook_net()
    for rows in (X, X + 1, X, X + 1):
        probabilities(net, rows)
    assert len(trainings) == 2


@pytest.mark.parametrize(
    "change",
    [
        {"net": make_net(lr=0.03)},
        {"net": make_net(optimizer__weight_decay=0.1)},
        {"net": make_net(criterion__weight=torch.tensor([1.0, 2, 3]).double())},
        {"rows": X + 1e-9},
        {"labels": y[::-1]},
        {"weights": np.arange(1, 61)},
        {"random_state": 1},
    ],
)
def test_whatever_training_sees_is_in_the_key(change, trainings, one_search):
    original = probabilities(make_net())
    assert not np.array_equal(probabilities(**{"net": make_net(), **change}), original)
    assert len(trainings) == 2


def test_equal_values_in_other_containers_hit(trainings, tmp_path):
    def net():
        weight = torch.tensor([1.0, 2, 3]).double()
        return make_net(criterion__weight=weight, module__activation=lambda: torch.nn.ELU())

    probabilities(net(), memory=tmp_path)
    labels = np.array(["a", "b", "c"])[y]
    probabilities(net(), np.asfortranarray(X), labels, np.ones(len(X)), memory=tmp_path)
    assert len(trainings) == 1


def test_a_hit_is_a_copy(trainings, one_search):
    expected = probabilities(make_net(), memory=None)
    for _ in range(3):
        model = LaplaceClassifier(make_net()).fit(X, y)
        assert_array_equal(model.predict_proba(X), expected)
        model.net_.partial_fit(X, y)


class Diary(Callback):
    def __init__(self, path):
        self.path = path

    def on_train_end(self, net, **kwargs):
        self.path.write_text("trained")


LOCK = threading.Lock()


class Locking(MLP):
    def forward(self, x):
        with LOCK:
            return super().forward(x)


class Patient(EarlyStopping):
    pass


@pytest.mark.parametrize(
    "case", ["checkpoint", "own callback", "subclass", "sink", "no seed", "no location"]
)
def test_what_is_never_cached(case, trainings, tmp_path, memory):
    net, options = {
        "checkpoint": (make_net(callbacks=[Checkpoint(None, dirname=tmp_path)]), {}),
        "own callback": (make_net(callbacks=[Diary(tmp_path / "diary")]), {}),
        "subclass": (make_net(callbacks=[Patient("train_loss")]), {}),
        "sink": (make_net(callbacks__print_log__sink=len), {}),
        "no seed": (make_net(), {"random_state": None}),
        "no location": (make_net(), {"memory": joblib.Memory()}),
    }[case]
    for _ in range(2):
        probabilities(net, **{"memory": memory, **options})
    assert len(trainings) == 2


def test_code_with_no_fingerprint_is_not_kept_in_a_folder(trainings, tmp_path):
    for _ in range(2):
        probabilities(make_net(module=Locking), memory=tmp_path)
    assert len(trainings) == 2


def test_a_net_of_library_code_alone_is_reused_across_the_process(trainings):
    for _ in range(2):
        probabilities(make_net(module=functools.partial(torch.nn.Linear, 4, 3)))
    assert len(trainings) == 1


@pytest.mark.parametrize(
    "value",
    [
        MLP,
        functools.wraps(torch.tanh)(lambda x: x),
        functools.wraps(torch.nn.functional.relu)(lambda x: x),
        functools.cache(probabilities),
        torch.no_grad()(probabilities),
        np.frompyfunc(probabilities, 1, 1),
        type("Settings", (dict,), {})(),
        torch.zeros(1).as_subclass(type("Odd", (torch.Tensor,), {})),
        collections.defaultdict(probabilities),
        make_net(module=torch.nn.Linear, module__hook=probabilities),
        joblib.Memory,
        pytest,
    ],
    ids=lambda value: type(value).__name__,
)
def test_any_other_code_is_the_users(value):
    assert open_cache("auto").key([{"inside": value}]) is None


def test_frames_and_generators_hold_none_of_the_users_code():
    frame = pd.DataFrame({"a": [1.0, 2.0], "b": ["p", "q"], "c": pd.Categorical(["p", "q"])})
    assert open_cache("auto").key([frame, np.random.default_rng(0), torch.relu, np.tanh])


def test_a_mask_is_part_of_an_array():
    assert (
        len({digest(X), digest(np.ma.array(X, mask=X > 0)), digest(np.ma.array(X, mask=X < 0))})
        == 3
    )


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs a newer torch")
def test_a_precision_set_by_backend_is_in_the_key(trainings, one_search):
    probabilities(make_net())
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        probabilities(make_net())
    finally:
        matmul.fp32_precision = before
    assert len(trainings) == 2


def test_the_process_cache_is_bounded_and_drops_networks_last():
    cache = ProcessCache(max_bytes=30_000)
    cache.put("net", np.zeros(1000), code={})
    for key in "abcd":
        cache.put(key, [torch.zeros(2000)])
    cache.put("huge", np.zeros(10_000))
    assert [key for key in ["net", *"abcd", "huge"] if cache.get(key) is not None] == ["net", *"cd"]


def test_a_counter_hides_no_setting_beside_it(trainings, tmp_path):
    state = {"calls": 0, "rate": 0.1}

    class Module(MLP):
        def forward(self, x):
            state["calls"] += 1
            return super().forward(torch.nn.functional.dropout(x, state["rate"], self.training))

    for rate in (0.1, 0.1, 0.5):
        state.update(calls=0, rate=rate)
        probabilities(make_net(module=Module), memory=tmp_path)
    assert len(trainings) == 2


def test_a_hit_uses_the_classes_of_a_cell_that_was_run_again(trainings, tmp_path):
    LaplaceClassifier(notebook_net(), memory=tmp_path).fit(X, y)
    net = notebook_net()
    assert type(LaplaceClassifier(net, memory=tmp_path).fit(X, y).net_.module_) is net.module
    assert len(trainings) == 1


SCRIPT = """
from sklearn.model_selection import cross_val_score
from tests.support import MLP, make_data, make_net
from sklaplace import LaplaceClassifier

def score(memory):
    model = LaplaceClassifier(make_net(module=Module), memory=memory, prior_precision=1.0)
    return list(cross_val_score(model, *make_data(), cv=2, n_jobs=2, scoring="neg_log_loss"))

for gain in (1, 5):
    exec(f"class Module(MLP):\\n def forward(self, x):\\n"
         f"  return super().forward(x * {gain} if self.training else x)")
    assert score(FOLDER) == score(None)
"""


@pytest.mark.thorough
def test_a_worker_process_sees_an_edit_to_a_scripts_class(tmp_path):
    (tmp_path / "script.py").write_text(f"FOLDER = {str(tmp_path)!r}" + SCRIPT)
    root = str(Path(__file__).parents[2])
    command = [sys.executable, tmp_path / "script.py"]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": root})


@pytest.mark.parametrize("size", [0, 1, 3])
def test_a_tensor_counts_by_its_values_whatever_its_stride(size):
    column = torch.arange(5.0 * size).reshape(size, 5)[:, 2]
    assert digest(column) == digest(torch.tensor(column.tolist()))
    assert digest(column) != digest(torch.ones(size + 1))


@pytest.mark.parametrize("caller", ["a loop", "a grid"])
def test_an_edit_that_no_key_can_see_is_trained_again(caller, tmp_path):
    path = str(tmp_path / "rate")

    class Module(MLP):
        def forward(self, x):
            rate = float(Path(path).read_text())
            return super().forward(torch.nn.functional.dropout(x, rate, self.training))

    base = clone(LaplaceClassifier(make_net(module=Module)))
    for rate in ("0.1", "0.5"):
        Path(path).write_text(rate)
        if caller == "a loop":
            model = clone(base).set_params(prior_precision=1.0).fit(X, y)
        else:
            grid = {"model": [base], "model__prior_precision": [1.0]}
            model = GridSearchCV(Pipeline([("model", LaplaceClassifier())]), grid, cv=2).fit(X, y)
    expected = probabilities(make_net(module=Module), prior_precision=1.0, memory=None)
    assert_array_equal(model.predict_proba(X), expected)
