"""The rows and modules behind the recorded results. Pickles name the modules, so they stay here."""

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from torch import nn

from tests.support import MLP, make_data


class Named(nn.Module):
    def __init__(self, n_outputs=3):
        super().__init__()
        self.table, self.body = nn.Embedding(4, 2, dtype=torch.float64), MLP(n_outputs)

    def forward(self, numbers, code, known):
        return self.body(torch.cat([numbers.where(known[:, None], 0), self.table(code)], 1))


class Unusual(nn.Module):
    """Has a shared layer, a norm and a bare weight, whose Jacobians do not all factor."""

    def __init__(self, n_outputs=3):
        super().__init__()
        self.shared, self.norm = nn.Linear(4, 4), nn.LayerNorm(4)
        self.gain, self.last = nn.Parameter(torch.ones(4)), nn.Linear(4, n_outputs)
        self.double()

    def forward(self, x):
        return self.last(self.gain * self.norm(self.shared(self.shared(x).tanh())).tanh())


def convolutions():
    layers = nn.Conv2d(1, 2, 2), nn.BatchNorm2d(2), nn.Tanh(), nn.Flatten(), nn.Linear(8, 3)
    return nn.Sequential(*layers).double()


def numbers(X):
    return X


def raw(X):
    frame = pd.DataFrame(X, columns=list("abcd"))
    return frame.assign(b=np.where(X[:, 1] > 1, np.nan, X[:, 1]), d=np.where(X[:, 3] > 0, "u", "v"))


def exposed(X):
    return raw(X).assign(years=np.exp(X[:, 2] / 2))


def typed(X):
    """Return text that the encoder reads in each of its ways, and a long tail."""
    days = pd.Timestamp("2020-06-15") + pd.to_timedelta(np.round(300 * X[:, 2]), unit="D")
    return pd.DataFrame(
        {
            "shop": [f"Shop {round(12 * value)}" for value in X[:, 0]],
            "note": [
                f"order {a:.4f} came {'late' if b > 0 else 'early'} today" for a, b in X[:, :2]
            ],
            "price": [f"{value:.2f} €".replace(".", ",") for value in 9 * X[:, 1]],
            "day": days.strftime("%d %b %Y"),
            "size": np.exp(2 * X[:, 3]),
            "row": np.arange(len(X)),
        }
    )


def dated(X):
    """Return every kind of column. Other rows have categories and gaps that these lack."""
    hours = pd.to_timedelta(np.round(1000 * X[:, 0]), unit="h")
    return pd.DataFrame(
        {
            "date": (pd.Timestamp("2020-01-01") + hours).where(X[:, 3] < 1),
            "zoned": pd.Timestamp("2020-01-01", tz="UTC") - hours / 7,
            "duration": pd.to_timedelta(np.round(100 * X[:, 1]), unit="s"),
            "category": pd.Categorical([f"c{round(4 * value)}" for value in X[:, 2]]),
            "mixed": pd.Series(["a", 1, None, 2.5, True])[np.arange(len(X)) % 5].to_numpy(),
            "identifier": [f"id{value:.6f}" for value in X[:, 0]],
            "flag": X[:, 3] > 0,
            "count": pd.array(np.round(3 * X[:, 3]), dtype="Int64"),
            "constant": 1.0,
            "empty": np.nan,
        }
    )


def declared(X):
    """Return limits, an order, a time zone and a column that is seldom other than zero."""
    hours = pd.to_timedelta(np.round(1000 * X[:, 2]), unit="h")
    return pd.DataFrame(
        {
            "level": ["<0.5" if value < 0.5 else f"{value:.2f}" for value in np.exp(X[:, 0])],
            "grade": pd.cut(X[:, 1], [-9, -1, 0, 1, 9], labels=list("dcba")),
            "when": pd.Timestamp("2020-01-01", tz="Australia/Sydney") + hours,
            "fee": X[:, 3] * (X[:, 3] > 1.5),
        }
    )


def repeated(X):
    """Return rows that recur."""
    return np.round(1.5 * X[:, :2])


def named(X):
    return {"numbers": X[:, :2], "code": (X[:, 3] > 0) + 2 * (X[:, 2] > 0), "known": X[:, 1] > -1}


def images(X):
    return np.c_[X, np.sin(X), X[:, 0] * X[:, 1]].reshape(-1, 1, 3, 3)


def compressed(X):
    return sparse.csr_matrix(np.where(np.abs(X) > 0.4, X, 0))


_SHAPED = ("fanning", "costs", "capped", "counts", "durations")


def examples(form, task, n=40, seed=0):
    """Return rows in one of the forms above, and their targets."""
    X, y = make_data("one_target" if task in _SHAPED else task, n, seed)
    if task == "fanning":  # The noise grows along the first column.
        y = X[:, 2] + (y - X[:, 0] - np.sin(2 * X[:, 1])) * np.exp(X[:, 0])
    if task == "costs":
        y = np.exp(y) * (y > -1)
    if task == "counts":
        y = np.exp(y).round()
    if task == "durations":
        y = (1000 * y).astype("m8[ms]")
    if task == "capped":
        y = y.clip(max=0.5)
    if form is repeated:  # Each row has its own target.
        own = np.cos(9 * form(X) @ [1, 7])
        y = own > 0 if task != "costs" else np.exp(own)
    return form(X), y
