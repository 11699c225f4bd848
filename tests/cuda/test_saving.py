"""A model from a GPU goes back to it, and opens where it is missing."""

import copy
import os
import pickle
import subprocess
import sys
from pathlib import Path

import joblib
import pytest
import torch
from sklearn.compose import TransformedTargetRegressor
from sklearn.frozen import FrozenEstimator
from skorch.callbacks import LRScheduler
from torch import nn

import sklaplace as sl
from sklaplace.nets import freeze
from tests.cuda.support import (
    DEVICE,
    MODELS,
    NEW,
    assert_alike,
    data_for,
    device_of,
    every_model,
    fitted,
    own,
)
from tests.support import MLP, everything, make_data

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore:The net holds a module inst")]


class Remembering(MLP):
    """It holds tensors that ``Module.to`` does not move, and its device."""

    def __init__(self):
        super().__init__()
        self.place, self.name = torch.device(DEVICE), DEVICE
        self.scales = {"inputs": torch.full((4,), 0.5, device=DEVICE)}
        self.scales["inputs"].power = 2

    def forward(self, x):
        scales = self.scales["inputs"]
        self.latest = super().forward(x.to(self.place).to(self.name) * scales**scales.power)
        return self.latest


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.last = nn.GRU(2, 3, batch_first=True), nn.Linear(3, 3)

    def forward(self, x):
        return self.last(self.rnn(x.view(-1, 2, 2))[0][:, -1])


def parallel():
    return nn.DataParallel(MLP(), [torch.device(DEVICE).index])


def layers():
    return nn.Sequential(nn.Linear(4, 5), nn.SiLU(), nn.Linear(5, 3)).to(DEVICE)


#: Settings of a net that put tensors where skorch does not look for them.
NETS = {
    "instance": lambda: {"module": layers()},
    "scheduler": lambda: {"callbacks": [LRScheduler("StepLR", step_size=4)]},
    "loss weights": lambda: {"criterion__weight": torch.ones(3, device=DEVICE).double()},
    "attributes": lambda: {"module": Remembering},
    "recurrent": lambda: {"module": Recurrent},
    "parallel": lambda: {"module": parallel},
    "integer": lambda: {"device": torch.device(DEVICE).index},
}


def net_with(what):
    return own("multiclass", **{"device": DEVICE} | NETS[what]())


def awkward_models():
    X, y = make_data()
    models = {what: sl.RGPRClassifier(net_with(what)) for what in NETS}
    for what in ("instance", "scheduler", "loss weights"):
        models[f"ensemble, {what}"] = sl.DeepEnsembleClassifier(net_with(what), n_estimators=2)
        models[f"duq, {what}"] = sl.DUQClassifier(net_with(what))
    trained = net_with("scheduler").fit(X, y)
    for kind in (sl.SWAGClassifier, sl.DUQClassifier):
        models[f"frozen, {kind.__name__}"] = kind(FrozenEstimator(trained))
        models[f"freeze, {kind.__name__}"] = kind(freeze(Remembering().to(DEVICE)))
    inner = own("one_target", device=DEVICE, callbacks=[LRScheduler("StepLR", step_size=4)])
    inside = TransformedTargetRegressor(sl.MAPRegressor(inner))
    models["inside another library's"] = sl.ResidualGPRegressor(inside)
    return {name: model.fit(*data_for(model)) for name, model in models.items()}


@pytest.fixture(scope="module")
def models():
    return {name: fitted(name) for name in MODELS} | awkward_models()


LOADER = """
import sys, warnings, joblib, pickle
from tests.cuda.support import NEW, device_of, everything
found = {}
for name, saved in joblib.load(sys.argv[1]).items():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = pickle.loads(saved)
    found[name] = everything(model, NEW), [str(w.message) for w in caught]
joblib.dump(found, sys.argv[1])
"""


def opened_with(models, path, before="", **environment):
    joblib.dump({name: pickle.dumps(model) for name, model in models.items()}, path)
    paths = os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])
    command = [sys.executable, "-c", before + LOADER, path]
    subprocess.run(command, check=True, env=os.environ | environment | {"PYTHONPATH": paths})
    for name, (found, warned) in joblib.load(path).items():
        assert_alike({name: found}, {name: everything(models[name], NEW)}, 1e-4)
        assert set(warned) == {
            f"The model was fitted on {DEVICE}, which is not here. It will use the CPU."
        }, name


def test_all_open_in_a_process_without_a_gpu(models, tmp_path):
    opened_with(models, tmp_path / "models", CUDA_VISIBLE_DEVICES="")


def test_all_open_in_a_process_that_has_only_another_gpu(models, tmp_path):
    if DEVICE == "cuda:0":
        pytest.skip("needs two devices")
    before = "import fakecuda" if "fakecuda" in sys.modules else ""
    opened_with(models, tmp_path / "models", before, CUDA_VISIBLE_DEVICES="0", FAKECUDA_DEVICES="1")


def test_all_go_back_to_their_gpu_and_saving_leaves_them_there(models, tmp_path):
    for name, model in models.items():
        expected = {name: everything(model, NEW)}
        joblib.dump(model, tmp_path / "model")
        with torch.inference_mode():
            twins = copy.deepcopy(model), joblib.load(tmp_path / "model")
        for twin in (model, *twins):
            assert "inside" in name or device_of(twin) == DEVICE, name
            assert_alike({name: everything(twin, NEW)}, expected, 0)


def test_views_stay_views_and_lazy_weights_stay_lazy():
    module = nn.Sequential(nn.LazyLinear(3)).to(DEVICE)
    module.whole = torch.zeros(8, device=DEVICE)
    module.part = module.whole[2:6:2]
    model = sl.MAPClassifier(own("multiclass", module=module, device=DEVICE))
    assert pickle.loads(pickle.dumps(model)).estimator.module[0].has_uninitialized_params()
    twin = copy.deepcopy(model).estimator.module
    twin.part += 1
    assert twin.whole.tolist() == [0, 0, 1, 0, 1, 0, 0, 0]
    assert str(twin.whole.device) == DEVICE
    assert not module.whole.any()


@every_model
def test_no_private_path_is_saved(name):
    assert b"sklaplace._" not in pickle.dumps(fitted(name))


@pytest.mark.parametrize("kind", [sl.MAPClassifier, sl.DeepEnsembleClassifier])
@pytest.mark.parametrize("what", ["instance", "scheduler"])
def test_a_loaded_net_trains_on_as_the_saved_one_does(kind, what):
    X, y = make_data()
    model = kind(net_with(what)).fit(X, y)
    twin = pickle.loads(pickle.dumps(model))
    nets = [getattr(each, "estimators_", [each])[0].net_ for each in (model, twin)]
    before = nets[0].predict_proba(X := X.astype("f4" if what == "instance" else "f8"))
    found, expected = ({"p": net.partial_fit(X, y).predict_proba(X)} for net in nets)
    assert abs(found["p"] - before).max() > 1e-4
    assert_alike(found, expected, 1e-6)
