"""A GPU against the CPU: agreement, and the time of training, curvature and prediction.

The rows are synthetic, and the work goes through the public API, from NumPy arrays to NumPy arrays.
Both devices train for the same number of epochs. The curvature and the predictions then come from
one set of trained weights, and the script fails if the two devices disagree on them. The built-in
net does the same work on both. On the ResNet the CPU gets fewer images, so compare the rates there.

    python examples/benchmarks/gpu.py --quick
"""

import argparse
import copy
import importlib.util
import platform
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import harness
import numpy as np
import pandas as pd
import torch
from sklearn.frozen import FrozenEstimator
from skorch import NeuralNetClassifier
from torch import Tensor, nn

from sklaplace import LaplaceClassifier
from sklaplace.nets import TabularNetClassifier

#: Rows, epochs and the members' width.
TABLES: list[tuple[int, int, Any]] = [
    (1000, 25, "auto"),
    (10_000, 25, "auto"),
    (100_000, 4, "auto"),
    (1_000_000, 1, "auto"),
    (20_000, 2, 512),
]
#: The largest relative gap allowed. The built-in net is float64; cuDNN may convolve in TF32.
TABLE_TOLERANCE, IMAGE_TOLERANCE = 1e-5, 2e-2
PRIOR_PRECISION = 100.0


class Bench:
    """The devices, a clock, and the results so far."""

    def __init__(self, quick: bool) -> None:
        self.quick = quick
        self.devices = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
        self.rates: dict[str, dict[str, float]] = {}
        self.failures: list[str] = []

    def time(self, name: str, device: str, n_rows: int, work: Callable[[], Any]) -> None:
        """Print the time of some work on ``n_rows`` rows: the least of three, if it is short."""
        times: list[float] = []
        while not times or (not self.quick and len(times) < 3 and sum(times) < 0.5):
            synchronize(device)
            start = time.perf_counter()
            work()
            synchronize(device)
            times.append(time.perf_counter() - start)
        rate = self.rates.setdefault(name, {})[device] = n_rows / min(times)
        say(f"{name}, {device}: {min(times):.3f} s for {n_rows:,} rows, {rate:,.0f} a second")

    def compare(self, name: str, models: list[Any], X: np.ndarray, tolerance: float) -> None:
        """Check that the devices' models predict alike, if there are two."""
        if len(models) < 2:
            return
        ours, reference = (model.predict_latent(X) for model in models)
        gaps = {
            "mean": np.abs(ours.mean - reference.mean).max() / np.abs(reference.mean).max(),
            "variance": np.abs(ours.variance / reference.variance - 1).max(),
            "probability": np.abs(np.subtract(*(m.predict_proba(X) for m in models))).max(),
        }
        listed = ", ".join(f"{what} {gap:.1e}" for what, gap in gaps.items())
        say(f"{name}, largest gaps between the devices (at most {tolerance:.0e}): {listed}")
        if not all(gap <= tolerance for gap in gaps.values()):
            self.failures.append(f"{name}: the devices disagree")

    @contextmanager
    def carrying_on(self, name: str) -> Iterator[None]:
        """Keep an error for the end, so that it does not cost the other measurements."""
        try:
            yield
        except Exception as error:
            say(traceback.format_exc())
            self.failures.append(f"{name}: {type(error).__name__}")

    def show(self, title: str) -> None:
        """Print the rates since the last such table."""
        table = pd.DataFrame(self.rates, index=self.devices).T
        if "cuda" in table:
            table["cuda over cpu"] = (table["cuda"] / table["cpu"]).map(
                "{:.2f}".format, na_action="ignore"
            )
        harness.show(f"{title}: rows a second", table, "{:,.0f}")
        say("")
        self.rates = {}


def say(text: str) -> None:
    print(text, flush=True)


def synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def hardware() -> str:
    """Name the processor, the GPU and torch."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    cpu = f"{next(names, platform.machine())}, {torch.get_num_threads()} thread(s)"
    found = torch.cuda.is_available()
    gpu = "none, so the CPU is timed alone"
    if found:
        gpu = getattr(
            torch.cuda.get_device_properties(), "name", "emulated, so the times say nothing"
        )
    return f"torch {torch.__version__}\nCPU: {cpu}\nGPU: {gpu}\n"


def laplace(net: Any, device: str, subset: str, structure: str) -> LaplaceClassifier:
    """Return an unfitted model over a copy of a trained net, on ``device``."""
    net = copy.deepcopy(net)
    net.device = device
    net.module_.to(device).eval()
    return LaplaceClassifier(
        FrozenEstimator(net),
        subset_of_weights=subset,
        hessian_structure=structure,
        prior_precision=PRIOR_PRECISION,
        memory=None,
    )


def train(net: Any, X: np.ndarray, y: np.ndarray) -> None:
    torch.manual_seed(0)
    net.fit(X, y)


def make_table(n_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Return 20 numeric columns, and five classes that depend on them through a curve."""
    rng = np.random.default_rng(0)
    weights, X = rng.normal(size=(20, 5)), rng.normal(size=(n_rows, 20))
    return X, (np.sin(X) @ weights + rng.gumbel(size=(n_rows, 5))).argmax(axis=1)


def time_table(bench: Bench, n_rows: int, epochs: int, width: Any) -> None:
    """Time the built-in net on one table. Its encoder runs on the CPU either way, and counts."""
    X, y = make_table(n_rows)
    name = f"{n_rows:,} rows" + ("" if width == "auto" else f", width {width}")
    # One thread is the default, and more than one do not pay on a small table.
    threads = torch.get_num_threads() if n_rows > 10_000 else 1
    say(f"{name}: {epochs} epoch(s), with n_jobs={threads}")
    for device in bench.devices:
        net = TabularNetClassifier(max_epochs=epochs, width=width, n_jobs=threads, device=device)
        bench.time(f"{name}, training", device, n_rows, partial(train, net, X, y))
    for subset in (
        ["last_layer", "all"] if n_rows <= 100_000 and width == "auto" else ["last_layer"]
    ):
        label = f"{name}, {subset} kron"
        models = [laplace(net, device, subset, "kron") for device in bench.devices]
        for device, model in zip(bench.devices, models, strict=True):
            bench.time(f"{label}, curvature", device, n_rows, partial(model.fit, X, y))
            bench.time(f"{label}, prediction", device, n_rows, partial(model.predict_proba, X))
        bench.compare(label, models, X[:1000], TABLE_TOLERANCE)


def tables(bench: Bench) -> None:
    """Time the built-in classifier, from a thousand rows to a million."""
    X, y = make_table(200)
    for device in bench.devices:  # Warm up.
        with bench.carrying_on(f"warming up {device}"):
            net = TabularNetClassifier(max_epochs=2, device=device).fit(X, y)
            for subset in ("last_layer", "all"):
                laplace(net, device, subset, "kron").fit(X, y).predict_proba(X)
    for n_rows, epochs, width in [(500, 2, "auto")] if bench.quick else TABLES:
        with bench.carrying_on(f"{n_rows:,} rows"):
            time_table(bench, n_rows, epochs, width)
    bench.show("The built-in net")


class Block(nn.Module):
    """Two convolutions, and a shortcut round them."""

    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.body = nn.Sequential(
            convolution(before, after, 3, stride), nn.ReLU(), convolution(after, after, 3, 1)
        )
        self.shortcut = nn.Identity() if stride == 1 else convolution(before, after, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.body(x) + self.shortcut(x))


def convolution(before: int, after: int, size: int, stride: int) -> nn.Module:
    layer = nn.Conv2d(before, after, size, stride, padding=size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(after))


def resnet18(width: int) -> nn.Module:
    """Return ResNet-18 for 32 × 32 images. At a width of 64 it has 11 million weights."""
    widths = [width * factor for factor in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
    return nn.Sequential(
        convolution(3, width, 3, 1),
        nn.ReLU(),
        *map(Block, widths, widths[1:]),
        nn.AvgPool2d(4),
        nn.Flatten(),
        nn.Linear(widths[-1], 10),
    )


def make_images(n_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Return noisy copies of ten random images."""
    rng, y = np.random.default_rng(0), np.arange(n_rows) % 10
    patterns = rng.standard_normal((10, 3, 32, 32), np.float32)
    return 0.1 * patterns[y] + rng.standard_normal((n_rows, 3, 32, 32), np.float32), y


def untrained_resnet(bench: Bench, device: str) -> NeuralNetClassifier:
    return NeuralNetClassifier(
        partial(resnet18, 4 if bench.quick else 64),
        criterion=nn.CrossEntropyLoss,
        optimizer=torch.optim.Adam,
        lr=1e-3,
        max_epochs=1,
        batch_size=128,
        train_split=None,
        device=device,
        verbose=0,
    )


def time_posterior(
    bench: Bench, name: str, model: Any, device: str, X: np.ndarray, y: np.ndarray
) -> None:
    """Time a warm model's ``fit`` and ``predict_proba``."""
    bench.time(f"{name}, curvature", device, len(X), partial(model.fit, X, y))
    bench.time(f"{name}, prediction", device, len(X), partial(model.predict_proba, X))


class Peer:
    """laplace-torch over the same weights, and like us from NumPy arrays to NumPy arrays."""

    class Slices(list):
        """Its best case: a loader that slices tensors."""

        def __init__(self, X: np.ndarray, y: np.ndarray) -> None:
            self.dataset = torch.from_numpy(X)
            super().__init__(zip(self.dataset.split(128), torch.tensor(y).split(128), strict=True))

    def __init__(self, net: Any, device: str, structure: str) -> None:
        from laplace import Laplace

        module, self.device = copy.deepcopy(net.module_).to(device).eval(), device
        self.model = Laplace(
            module, "classification", "last_layer", structure, prior_precision=PRIOR_PRECISION
        )

    def fit(self, X: np.ndarray, y: np.ndarray) -> None:
        self.model.fit(self.Slices(X, y))

    @torch.no_grad()
    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        batches = torch.from_numpy(X).split(128)
        return torch.cat([self.model(batch.to(self.device)) for batch in batches]).cpu().numpy()


def resnet(bench: Bench) -> None:
    """Time a ResNet-18 with a posterior on its last layer, beside laplace-torch."""
    sizes = {"cuda": 60, "cpu": 40} if bench.quick else {"cuda": 25_600, "cpu": 512}
    X, y = make_images(sizes[bench.devices[0]])
    few = slice(20 if bench.quick else 128)
    nets = {device: untrained_resnet(bench, device) for device in bench.devices}
    for device, net in nets.items():
        train(net, X[few], y[few])  # Warm up.
        rows = slice(sizes[device])
        bench.time(
            "one epoch of skorch", device, sizes[device], partial(train, net, X[rows], y[rows])
        )
    net = nets[bench.devices[0]]
    for structure in ("kron", "diag", "full"):
        name = f"last_layer {structure}"
        with bench.carrying_on(name):
            models = [laplace(net, device, "last_layer", structure) for device in bench.devices]
            for model in models:  # This warms them up too.
                model.fit(X[few], y[few]).predict_proba(X[few][:10])
            bench.compare(name, models, X[-few.stop :], IMAGE_TOLERANCE)
            for device, model in zip(bench.devices, models, strict=True):
                time_posterior(bench, name, model, device, X[: sizes[device]], y[: sizes[device]])
        # Its full curvature takes one pass through the network for each weight of the last layer.
        with_peer = importlib.util.find_spec("laplace") and structure != "full"
        for device in bench.devices if with_peer else []:
            with bench.carrying_on(f"laplace-torch, {name}, {device}"):
                peer = Peer(net, device, structure)
                peer.fit(X[:10], y[:10])  # Warm up.
                peer.predict_proba(X[:10])
                rows = slice(sizes[device])
                time_posterior(bench, f"laplace-torch, {name}", peer, device, X[rows], y[rows])
    bench.show("ResNet-18")


def main() -> None:
    parts = {part.__name__: part for part in (tables, resnet)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--quick", action="store_true", help="few rows: a check, not a measurement")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    say(hardware())
    bench = Bench(options.quick)
    for name in options.parts:
        start = time.perf_counter()
        with bench.carrying_on(name):
            parts[name](bench)
        say(f"The part {name!r} took {time.perf_counter() - start:.0f} s.\n")
    if bench.failures:
        raise SystemExit("\n".join(["These failed:", *bench.failures]))


if __name__ == "__main__":
    main()
