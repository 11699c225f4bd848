"""Fit a posterior to rows that stay on a Dask cluster, and score them there.

It starts two worker processes on this machine. For a real cluster, pass its address to Client.

    python examples/cluster.py [--quick]
"""

import sys

import dask.array as da
import numpy as np
import torch
from dask.distributed import Client, LocalCluster
from sklearn.frozen import FrozenEstimator
from skorch import NeuralNetRegressor
from torch import nn

from sklaplace import LaplaceRegressor, RGPRRegressor


def module() -> nn.Module:
    return nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 1))


def main() -> None:
    n_rows = 20_000 if "--quick" in sys.argv else 500_000
    rng = da.random.default_rng(0)
    X = rng.standard_normal((n_rows, 20), chunks=(n_rows // 10, 20)).astype(np.float32)
    noise = rng.standard_normal(n_rows, chunks=n_rows // 10)
    y = (da.sin(X[:, 0]) + X[:, 1] + 0.3 * noise).astype(np.float32)

    cluster = LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address=None)
    with cluster, Client(cluster):
        torch.manual_seed(0)
        net = NeuralNetRegressor(
            module, optimizer=torch.optim.Adam, max_epochs=1, train_split=None, verbose=0
        )
        for rows, targets in zip(X.blocks, y.blocks, strict=True):
            net.partial_fit(rows.compute(), targets.compute()[:, None])

        base = LaplaceRegressor(FrozenEstimator(net), subset_of_weights="last_layer")
        model = RGPRRegressor(base).fit(X, y)
        mean, std = model.predict(X, return_std=True)  # Lazy, like X.
        far = model.predict(100 * X, return_std=True)[1]
        covered, near, far = da.compute(
            (abs(y - mean) < 1.645 * std).mean(), std.mean(), far.mean()
        )

    print(f"Noise: {model.noise_[0]:.2f} (the truth is 0.30)")
    print(f"90% intervals cover {covered:.1%} of the {n_rows:,} rows")
    print(f"Mean deviation: {near:.2f} on the data, and {far:.1f} a hundred times as far out")


if __name__ == "__main__":
    main()
