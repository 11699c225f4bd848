"""How often the host waits for the device, and how many operations it launches."""

import numpy as np
import pytest

import sklaplace as sl
from sklaplace import nets
from sklaplace._data import rows
from sklaplace.datasets import far_away
from sklaplace.nets._tabular.trainer import Trainer
from tests.cuda.support import DEVICE, builtin, counting, every_kind, fitted, own, waits
from tests.support import make_data

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize(
    ("task", "options", "most"),
    [
        ("multiclass", {}, 60),
        ("targets", {}, 70),
        ("multiclass", {"optimizer": nets.SAM}, 140),
        ("multiclass", {"callbacks": [nets.OutlierExposure(far_away)]}, 200),
        ("multiclass", {"callbacks": [nets.ACET()]}, 850),
        ("targets", {"callbacks": [nets.FisherPenalty()]}, 350),
    ],
)
def test_a_training_step_never_waits_and_launches_little(task, options, most, monkeypatch):
    step, steps = Trainer.step, []

    def counted(*args):
        with counting() as counts:
            step(*args)
        steps.append(counts)

    monkeypatch.setattr(Trainer, "step", counted)
    builtin(task == "multiclass", device=DEVICE, **options).fit(*make_data(task, 600))
    assert len(steps) > 20
    assert sum(map(waits, steps)) == 0
    assert max(counts.total() for counts in steps) <= most


def waits_in(work, *args):
    with counting() as counts:
        work(*args)
    return waits(counts)


def test_swag_waits_only_for_each_lot_of_batches():
    X, y = make_data()
    net = own("multiclass", device=DEVICE)
    models = [
        sl.SWAGClassifier(net, n_iterates=2, steps_per_iterate=n, covariance_scale=1.0, memory=None)
        for n in (32, 64)
    ]
    few, more = (waits_in(model.fit, X, y) for model in models)
    assert more - few <= 3  # For 64 more steps.


@every_kind
def test_a_prediction_waits_a_fixed_number_of_times_for_each_batch(name, monkeypatch):
    model = fitted(name)
    predict = getattr(model, "predict_proba", lambda X: model.predict(X, return_std=True))
    predict(make_data()[0])  # It makes whatever it makes on first use.
    found = {}
    for size in (10, 40):
        monkeypatch.setattr(rows, "pass_size", lambda memory, device, size=size: size)
        found[size] = [waits_in(predict, make_data(n=n * size)[0]) for n in (1, 2, 5)]
    assert found[10] == found[40]
    each = np.diff(found[10]) / [1, 3]
    assert each[0] == each[1] <= 10 * getattr(model, "n_estimators", 1)
