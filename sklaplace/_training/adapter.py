"""From a skorch net to a ``Network``: its dtype, its device and what its module returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import sparse
from skorch import NeuralNet, NeuralNetClassifier
from torch import Tensor, nn

from sklaplace._data.fields import Fields
from sklaplace._data.partitions import Partitioned, applied
from sklaplace._data.rows import Rows, all_finite, batch_size
from sklaplace._likelihoods.links import log_softmax
from sklaplace._network.layers import code_columns
from sklaplace._network.network import ForwardError, Network, first_tensor
from sklaplace._training.builtin import BuiltinNet
from sklaplace._training.seeding import seeded

_SAMPLE_SIZE = 8


@dataclass(frozen=True)
class Adapter:
    """A network, and the form in which it takes rows."""

    network: Network
    dtype: torch.dtype
    device: torch.device

    def rows(self, X: Any) -> Rows:
        """Wrap a numeric array or a CSR matrix."""
        X = X if self.dtype.is_floating_point else applied(_require_whole, X)
        return Rows(X, self.dtype, self.device)


def sample_of(rows: Rows, size: int = _SAMPLE_SIZE) -> Tensor:
    """Return evenly spaced rows, repeated if there are too few."""
    return rows.take(np.linspace(0, len(rows) - 1, size).round().astype(int)).tensor()


def find_codes(network: Network, rows: Rows) -> Tensor:
    """Return ``code_columns`` from as many rows as are cheap, since a code must vary to be seen."""
    size = min(256, max(2, batch_size(network.memory_per_row)))
    return code_columns(network, sample_of(rows, size))


def adapt(net: NeuralNet, X: Any, *, classifier: bool, fields: Fields | None = None) -> Adapter:
    """Study an initialised net on a few rows of ``X``, and refuse one that would mislead."""
    weight = next((p for p in net.module_.parameters() if p.is_floating_point()), None)
    if weight is None:
        raise ValueError("The net's module has no weights to put a posterior on.")
    dtypes = [weight.dtype]
    embeds = any(isinstance(part, nn.Embedding | nn.EmbeddingBag) for part in net.module_.modules())
    head = X.head if isinstance(X, Partitioned) else X
    if fields is not None:
        dtypes = [torch.float64]
    elif embeds and _is_whole(head):
        dtypes.insert(0 if head.dtype.kind in "iu" else 1, torch.int64)

    with seeded(0, weight.device):  # A module that is wrongly random must not disturb others.
        for dtype in dtypes:
            sample = sample_of(Rows(X, dtype, weight.device))
            try:
                network = Network(net.module_, sample, classifier=classifier, fields=fields)
                break
            except ForwardError:
                if dtype is dtypes[-1]:
                    raise
        # Outputs that overflow are reported later, with their rows.
        if not isinstance(net, BuiltinNet) and all_finite(network(sample.clone())):
            network.require_independent_rows(sample)
            if classifier:
                _check_criterion(net, network)
            _check_agreement(net, network, sample, classifier)
    return Adapter(network, dtype, weight.device)


def as_arrays(tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    """Return named inputs as skorch takes them."""
    return {name: tensor.numpy() for name, tensor in tensors.items()}


def _is_whole(X: Any) -> bool:
    values = X.data if sparse.issparse(X) else X
    return bool(values.dtype.kind in "iub" or (values == np.rint(values)).all())


def _require_whole(X: Any) -> Any:
    if not _is_whole(X):
        raise ValueError("The module takes integer codes, but X has fractional values.")
    return X


def _check_criterion(net: NeuralNet, network: Network) -> None:
    """Refuse a loss that expects something other than what the module returns."""
    if type(net).get_loss not in (NeuralNet.get_loss, NeuralNetClassifier.get_loss):
        return
    criterion, kind = getattr(net, "criterion_", None), network.readout.kind
    takes_log = isinstance(net, NeuralNetClassifier)  # Before NLLLoss, skorch takes the log.
    accepted = {
        nn.NLLLoss: ["probabilities" if takes_log else "log-probabilities"],
        nn.CrossEntropyLoss: ["logits", "log-probabilities"],
        nn.BCEWithLogitsLoss: ["logits"],
        nn.BCELoss: ["probabilities"],
    }
    expected = next((kinds for loss, kinds in accepted.items() if isinstance(criterion, loss)), [])
    if not expected or kind in expected:
        return
    single = network.n_outputs == 1
    remedy = f"criterion=torch.nn.{'BCEWithLogitsLoss' if single else 'CrossEntropyLoss'}"
    if kind == "probabilities":
        remedy = f"the final {'sigmoid' if single else 'softmax'} removed, and {remedy}"
    raise ValueError(
        f"The module returns {kind}, but {type(criterion).__name__} under {type(net).__name__} "
        f"expects {expected[0]}. Build the net with {remedy}."
    )


def _check_agreement(net: NeuralNet, network: Network, sample: Tensor, classifier: bool) -> None:
    """Refuse a net whose predictions are not its module's: the posterior is the module's alone."""
    returned = network.run(sample.clone())
    if isinstance(returned, Mapping) or torch.bfloat16 in (
        sample.dtype,
        first_tensor(returned).dtype,
    ):
        return  # skorch cannot predict with these.
    # A stand-in predicts, since skorch switches its module to evaluation mode.
    stand_in = object.__new__(type(net))
    skipped = tuple(f"iterator_valid__{name}" for name in ("shuffle", "drop_last", "num_workers"))
    vars(stand_in).update({k: v for k, v in vars(net).items() if k not in skipped})
    vars(stand_in).update(module_=network.module, _set_training=lambda training=True: None)
    predict = stand_in.predict_proba if classifier else stand_in.predict
    rows = sample.cpu().clone()
    X = rows.numpy() if network.fields is None else as_arrays(network.keywords(rows))
    with torch.device("cpu"):  # Where skorch's data loader expects to be.
        theirs = np.asarray(predict(X), float).reshape(len(sample), -1)

    outputs = network(sample.clone()).double()
    candidates = [outputs]
    if classifier:
        candidates += [log_softmax(outputs).exp(), first_tensor(returned)]
    for candidate in candidates:
        ours = candidate.double().cpu().numpy().reshape(len(sample), -1)
        tolerance = 1e-2 * np.abs(ours).max() + 1e-6
        if ours.shape == theirs.shape and np.allclose(ours, theirs, rtol=0, atol=tolerance):
            return
    raise ValueError(
        "The net's predictions are not those of its module applied to X. Something else changes "
        "the rows or the outputs: a custom dataset or iterator, predict_nonlinearity, or an "
        "overridden method. Move that step into the module, or into a Pipeline."
    )
