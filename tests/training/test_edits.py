"""However a user's code changes between two fits, the result is that of ``memory=None``."""

import os
import sys
import types

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.gaussian_process.kernels import RBF
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from skorch import NeuralNetClassifier
from torch import nn

from sklaplace import (
    DeepEnsembleClassifier,
    LaplaceClassifier,
    MAPClassifier,
    ResidualGPRegressor,
    RGPRClassifier,
)
from tests.support import MLP, frozen_net, make_data, make_net

X, y = make_data(n=30)
FOLD = [(np.arange(20), np.arange(20, 30))]

# No edit shows in the weights or the outputs of a fresh module, since only the loss is changed.
CELL = """
class Net(NeuralNetClassifier):
    def get_loss(self, y_pred, y_true, X=None, training=False):
        return super().get_loss(y_pred, y_true) + ({term}) * y_pred.square().mean()
"""

#: What the user defines, what the loss reads, and the edit.
EDITS = {
    "global": ("RATE = 0", "RATE", "RATE = 1"),
    "teacher": (
        "teacher = MLP()",
        "teacher.eval()(X).square().mean().detach()",
        "teacher = MLP(width=9)",
    ),
    "teacher's weights": (
        "teacher = MLP()",
        "teacher(X).mean().item()",
        "teacher.double().last.bias.data += 1",
    ),
    "setting beside a counter": (
        "class Plan:\n rate, steps = 0, 0\n def step(self):\n  self.steps += 1\n"
        "  return self.rate\nplan = Plan()",
        "plan.step()",
        "plan.rate = 1",
    ),
    "annealed global": (
        "T = 1e-3\ndef anneal():\n global T\n T *= 0.9\n return T",
        "anneal()",
        "T = 5.0",
    ),
    "generator": (
        "rng = np.random.default_rng(0)",
        "rng.random()",
        "rng = np.random.default_rng(1)",
    ),
    "torch generator": (
        "rng = torch.Generator()",
        "torch.rand((), generator=rng)",
        "rng.manual_seed(1)",
    ),
    "module to a function": ("def read(m): return m.RATE", "read(config)", "config.RATE = 1"),
    "getattr": ("", "getattr(config, 'RA' + 'TE')", "config.RATE = 1"),
    "inner import": ("", "__import__('users_config').RATE", "config.RATE = 1"),
    "environment": ("", "float(os.environ['USERS_RATE'])", "os.environ['USERS_RATE'] = '1'"),
    "globals": ("RATE = 0", "globals()['RATE']", "RATE = 1"),
    "eval": ("RATE = 0", "eval('RATE')", "RATE = 1"),
    "file": ("path.write_text('0')", "float(path.read_text())", "path.write_text('1')"),
    "function": ("def rate(): return 0", "rate()", "def rate(): return 1"),
    "default": ("def rate(r=0): return r", "rate()", "rate.__defaults__ = (1,)"),
    "code": ("def rate(): return 0", "rate()", "rate.__code__ = (lambda: 1).__code__"),
    "closure": (
        "rate = (lambda r: lambda: r)(0)",
        "rate()",
        "rate.__closure__[0].cell_contents = 1",
    ),
    "class attribute": ("", "getattr(self, 'rate', 0)", "Net.rate = 1"),
    "method": ("", "0", "Net.get_loss = lambda self, p, t, **k: p.square().mean()"),
    "array": ("rates = np.zeros(2)", "rates[1]", "rates[1] = 1"),
    "attribute of a library": ("", "np.users_rate", "np.users_rate = 1"),
}
UNSEEN_BY_A_FOLDER = {
    "inner import",
    "environment",
    "globals",
    "eval",
    "file",
    "attribute of a library",
}


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    """Return a function that starts a notebook afresh, and gives its variables."""

    def start(*cells):
        config = types.ModuleType("users_config")
        config.RATE = 0
        monkeypatch.setitem(sys.modules, "users_config", config)
        monkeypatch.setenv("USERS_RATE", "0")
        monkeypatch.setattr(np, "users_rate", 0, raising=False)
        torch.manual_seed(0)
        space = {"__name__": "__main__", "config": config, "path": tmp_path / "rate"}
        space.update(os=os, np=np, torch=torch, MLP=MLP, NeuralNetClassifier=NeuralNetClassifier)
        exec("\n".join(cells), space)
        return space

    return start


def search(model, **options):
    grid = {"prior_precision": [1.0]} if hasattr(model, "prior_precision") else {"verbose": [0]}
    return GridSearchCV(model, grid, cv=FOLD, scoring="neg_log_loss", **options).fit(X, y)


def fit(model):
    return model.fit(X, y).predict_proba(X)


def validate(model):
    return cross_val_score(model, X, y, cv=FOLD, scoring="neg_log_loss")


def best(model):
    return search(model).best_estimator_


def candidate(model):
    return clone(clone(model)).set_params(verbose=0)


#: How the user comes by a model, and what is done with it before and after the edit.
USES = {
    "fit": (lambda model: model, fit),
    "fit a clone": (clone, fit),
    "fit a candidate": (candidate, fit),
    "fit the best": (best, fit),
    "search": (lambda model: model, lambda model: search(model).predict_proba(X)),
    "search a clone": (clone, lambda model: search(model, refit=False).best_score_),
    "search the best": (best, lambda model: search(model, refit=False).best_score_),
    "validate": (lambda model: model, validate),
    "validate a clone": (clone, validate),
    "validate a candidate": (candidate, validate),
    "validate a cloned pipeline": (lambda model: clone(make_pipeline(model)), validate),
    "validate the best": (best, validate),
    "set and fit clones of the best": (best, lambda model: fit(clone(model).set_params(verbose=0))),
}


def assert_edit_is_seen(notebook, edit, build, use=USES["fit"], memory="auto"):
    (setup, term, change), (obtain, run), results = EDITS[edit], use, []
    for cache in (memory, None):
        space = notebook(setup, CELL.format(term=term))
        options = {"criterion": nn.CrossEntropyLoss, "train_split": None, "verbose": 0}
        model = obtain(build(space["Net"](MLP, max_epochs=2, lr=0.1, **options), memory=cache))
        before = run(model)
        exec(change, space)
        results.append(run(model))
        assert not np.array_equal(before, results[-1])
    assert_array_equal(*results)


@pytest.mark.parametrize("use", ["fit", "search", "validate a clone"])
@pytest.mark.parametrize("edit", EDITS)
def test_every_edit_is_seen(edit, use, notebook):
    assert_edit_is_seen(notebook, edit, MAPClassifier, USES[use])


@pytest.mark.parametrize("use", USES)
def test_an_edit_that_no_fingerprint_shows_is_seen_in_every_use(use, notebook):
    assert_edit_is_seen(notebook, "environment", MAPClassifier, USES[use])


@pytest.mark.parametrize("edit", [edit for edit in EDITS if edit not in UNSEEN_BY_A_FOLDER])
def test_a_folder_sees_the_variables_that_code_names(edit, notebook, tmp_path):
    assert_edit_is_seen(notebook, edit, MAPClassifier, memory=tmp_path)


def rgpr(net, memory):
    return RGPRClassifier(clone(LaplaceClassifier(net, memory=memory)), prior_precision=1.0)


def ensemble(net, memory):
    return DeepEnsembleClassifier(clone(MAPClassifier(net, memory=memory)), n_estimators=2)


@pytest.mark.parametrize(
    ("build", "use"),
    [
        (rgpr, USES["fit the best"]),
        (rgpr, (lambda model: model, lambda model: fit(model.fit(X, y).estimator_))),
        (rgpr, (lambda model: best(model).estimator_, fit)),
        (ensemble, USES["fit"]),
        (ensemble, (lambda model: best(model).estimators_[0], fit)),
    ],
)
def test_an_inner_estimator_sees_an_edit(build, use, notebook):
    assert_edit_is_seen(notebook, "environment", build, use)


def rate():
    return float(os.environ["USERS_RATE"])


class Tilted(MLP):
    def forward(self, x):
        return super().forward(x) * (1 + rate())


@pytest.mark.parametrize("use", ["fit", "fit the best", "search", "validate a clone"])
def test_the_curvature_over_a_frozen_net_sees_an_edit(use, monkeypatch):
    (obtain, run), results = USES[use], []
    for memory in ("auto", None):
        monkeypatch.setenv("USERS_RATE", "0")
        net = frozen_net("multiclass", X, y, Tilted)
        run(model := obtain(LaplaceClassifier(net, prior_precision=1.0, memory=memory)))
        monkeypatch.setenv("USERS_RATE", "1")
        results.append(run(model))
    assert_array_equal(*results)


class Scaled(RegressorMixin, BaseEstimator):
    def fit(self, X, y):
        self.slope_ = rate()
        return self

    def predict(self, X):
        return self.slope_ * X[:, 0]


class Stretched(RBF):
    def __call__(self, X, Y=None, eval_gradient=False):
        scale = 1 + rate()
        return super().__call__(scale * X, None if Y is None else scale * Y, eval_gradient)


@pytest.mark.parametrize("part", ["model", "kernel"])
def test_a_residual_process_sees_an_edit(part, monkeypatch):
    (rows, targets), results = make_data("one_target", 30), []
    for memory in ("auto", None):
        model = ResidualGPRegressor(Scaled(), memory=memory)
        if part == "kernel":
            net = make_net("one_target", nn.Linear, module__in_features=4, module__out_features=1)
            model.set_params(estimator=net, kernel=Stretched(length_scale_bounds="fixed"))
        for value in "01":
            monkeypatch.setenv("USERS_RATE", value)
            found = model.fit(rows, targets).predict(rows, return_std=True)
        results.append(found)
    assert_array_equal(*results)
