"""The skeleton for a method with no skorch net: an encoded table, under a stand-in network."""

from collections import OrderedDict
from dataclasses import replace

import torch
from scipy import sparse
from torch import nn

from sklaplace._base.fit_data import Data
from sklaplace._base.targets import Values
from sklaplace._methods.gp.base import require_room
from sklaplace._network.network import Network
from sklaplace._training.adapter import Adapter
from sklaplace.preprocessing import TabularEncoder


def fit_encoder(data: Data) -> TabularEncoder:
    """Return an encoder of the rows of positive weight."""
    if sparse.issparse(data.X):
        (n, d), remedy = data.X.shape, "Reduce its columns first, as TruncatedSVD does"
        require_room(torch.device("cpu"), 4 * n * d, f"A dense {n:,} by {d:,} table", remedy)
    return TabularEncoder().fit(data.kept_rows(), sample_weight=data.weights)


def standardized(data: Data) -> Values:
    """Return the map from standardised outputs to the targets."""
    values = Values.of(data.y, data.weights)
    return replace(values, offset=values.mean, scale=values.deviation)


def stand_in(n_inputs: int, n_outputs: int, device: torch.device, *, given: bool) -> Adapter:
    """Return a network whose outputs are ``given`` in the leading columns, or else zero."""
    width = n_inputs + n_outputs * given
    weight = torch.zeros((n_outputs, width), dtype=torch.float64, device=device)
    weight.diagonal().fill_(float(given))
    layer = nn.Linear(width, n_outputs, bias=False, device="meta")  # It draws no random numbers.
    layer.weight = nn.Parameter(weight)
    module = nn.Sequential(OrderedDict(prior_mean=layer))
    network = Network(module, weight.new_zeros((2, width)), classifier=False)
    return Adapter(network, torch.float64, device)
