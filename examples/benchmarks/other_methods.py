"""The plain network, SWAG, deep ensembles and DUQ beside Laplace, each at its defaults.

The splits are the first of classification.py and regression.py. The AUROC is that of
score_samples, for the test rows against uniform noise within their columns' ranges.

    python examples/benchmarks/other_methods.py heart concrete --network mlp
"""

import argparse
import math
from functools import partial
from typing import Any

import classification
import harness
import pandas as pd
import torch
from sklearn.calibration import CalibratedClassifierCV
from sklearn.model_selection import StratifiedKFold
from skorch import NeuralNetClassifier, NeuralNetRegressor
from torch import nn

import sklaplace
from sklaplace import scorers
from sklaplace.datasets import UCI_NAMES, load_uci, uniform_noise

METHODS = ["Laplace", "MAP", "SWAG", "DeepEnsemble"]


def mlp(n_inputs: int, n_outputs: int) -> nn.Module:
    """Return two hidden layers of 64, with nothing to stop them overfitting."""
    hidden = nn.Linear(n_inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(64, n_outputs))


def own_net(shape: tuple[int, int], n_classes: int) -> Any:
    """Return a net that Adam trains on all the rows, for about 800 steps."""
    kind = NeuralNetClassifier if n_classes else NeuralNetRegressor
    return kind(
        partial(mlp, shape[1], n_classes or 1),
        criterion=nn.CrossEntropyLoss if n_classes else nn.MSELoss,
        optimizer=torch.optim.Adam,
        lr=3e-3,
        batch_size=64,
        max_epochs=math.ceil(800 * 64 / shape[0]),
        iterator_train__shuffle=True,
        train_split=None,
        verbose=0,
    )


def evaluate(name: str, split: int, network: str) -> list[dict[str, Any]]:
    """Fit and score every method on one split."""
    if classifier := name in classification.SETS:
        X, y, train, test = classification.load(name, split)
    else:
        data = load_uci(name)
        X, y, (train, test) = pd.DataFrame(data.data), data.target, data.splits[split]
    X_train, X_test, net, scale = X.iloc[train], X.iloc[test], None, 1.0
    outliers = uniform_noise(X_test)
    if network == "mlp":
        encoder = sklaplace.TabularEncoder().fit(X_train)
        X_train, X_test, outliers = map(encoder.transform, (X_train, X_test, outliers))
        net = own_net(X_train.shape, len(set(y)) if classifier else 0)
        if not classifier:
            scale = y[train].std()
            y = (y - y[train].mean()) / scale

    task = "Classifier" if classifier else "Regressor"
    methods = METHODS + ["DUQ"] * (classifier and net is None)
    models = {method: getattr(sklaplace, method + task)(net, memory=None) for method in methods}
    if classifier and net is not None:
        folds = StratifiedKFold(3, shuffle=True, random_state=0)
        models["temperature"] = CalibratedClassifierCV(
            models["MAP"], method="temperature", cv=folds, ensemble=False
        )
    records = []
    for method, model in models.items():
        with harness.stopwatch() as record:
            model.fit(X_train, y[train])
        record["NLL"] = math.log(scale) - scorers.neg_nll(model, X_test, y[test])
        if classifier:
            record["hits"] = model.score(X_test, y[test])
        else:
            low, high = model.predict_interval(X_test).T
            record["hits"] = ((low <= y[test]) & (y[test] <= high)).mean()
        if hasattr(model, "score_samples"):
            record["AUROC"] = scorers.ood_auroc(outliers)(model, X_test, y[test])
        records.append({"set": name, "model": method, **record})
    return records


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    known = [*classification.SETS, *UCI_NAMES]
    parser.add_argument("sets", nargs="*", metavar="SET", help=", ".join(known))
    parser.add_argument("--quick", action="store_true", help="one split of heart and yacht")
    parser.add_argument("--splits", type=int, choices=range(1, 6), default=3)
    parser.add_argument("--network", choices=["builtin", "mlp"], default="builtin")
    options = parser.parse_args()
    if options.quick:
        options.sets, options.splits = options.sets or ["heart", "yacht"], 1
    if not options.sets or not set(options.sets) <= set(known):
        parser.error(f"pass --quick, or some of: {', '.join(known)}")
    torch.set_num_threads(1)
    results = pd.DataFrame(
        record
        for name in options.sets
        for split in range(options.splits)
        for record in evaluate(name, split, options.network)
    )
    harness.show("Test NLL", harness.summarize(results, "NLL"))
    hits = harness.summarize(results, "hits")
    harness.show("Accuracy, or coverage of the 90% interval", hits, "{:.1%}")
    harness.show("AUROC against uniform noise", harness.summarize(results, "AUROC"), "{:.2f}")
    harness.show("Processor seconds per fit", harness.summarize(results, "fit_seconds"), "{:.1f}")


if __name__ == "__main__":
    main()
