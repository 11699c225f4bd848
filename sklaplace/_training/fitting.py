"""From ``FitData`` and a skorch net, trained here or frozen, to a ``FitContext``."""

import copy
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy import sparse
from sklearn.base import clone
from skorch import NeuralNet, NeuralNetBinaryClassifier
from skorch.dataset import ValidSplit
from torch import nn

from sklaplace._data.encoding import Encoding
from sklaplace._data.fields import Fields
from sklaplace._data.fit_data import FitData
from sklaplace._data.inputs import TableEncoding, encode_for_own_net, require_table
from sklaplace._data.partitions import Partitioned
from sklaplace._data.rows import working_on
from sklaplace._data.tables import as_key
from sklaplace._data.time_units import remember_unit
from sklaplace._likelihoods.regression.link import IDENTITY, LogLink
from sklaplace._likelihoods.regression.noise import NoiseFeatures
from sklaplace._network.device import resolve_device
from sklaplace._network.network import ForwardError, Network
from sklaplace._training.adapter import adapt, as_arrays, match_outputs, read_outputs
from sklaplace._training.builtin import is_own_net
from sklaplace._training.cache import Cache, Memo
from sklaplace._training.class_weights import remember_factors
from sklaplace._training.context import FitContext
from sklaplace._training.criteria import trains_by_torchs_loss
from sklaplace._training.own_splits import like_training
from sklaplace._training.reuse import TrainingResult, cloneable, fit_once
from sklaplace._training.seeding import seeded
from sklaplace._training.supervision import Split, fit_supervised
from sklaplace._training.trained import TrainedNetwork


@dataclass(frozen=True)
class Request:
    """An estimator's part in training.

    Attributes
    ----------
    owner
        The estimator's name, for messages.
    repeatable
        Whether another fit would have the same ``seed``, so that training is worth caching.
    inspect
        Is shown a user's net before it is trained, and may refuse it.
    link_scale
        Whether the method works on a built-in regressor's outputs before their link, and not on
        the means.
    trees
        Whether it leaves the network's outputs as they are, and so can add trees to them.
    """

    owner: str
    seed: int
    repeatable: bool
    cache: Cache | None
    last_layer_name: Any
    inspect: Callable[[FitContext], None]
    link_scale: bool = True
    trees: bool = True

    @property
    def training_cache(self) -> Cache | None:
        return self.cache if self.repeatable else None


def train(
    net: NeuralNet, data: FitData, request: Request, *, frozen: bool
) -> tuple[NeuralNet, FitContext]:
    """Train a clone of ``net``, or find it in the cache, or take a ``frozen`` net as it is."""
    if not frozen:
        data.targets().require_trainable()
        warn_if_trained(net)
        net = cloneable(net)
    prepare = _prepare_own if is_own_net(net) else _prepare_builtin
    result, trained, data = prepare(net, data, request, frozen)
    if data.classifier and not frozen:
        remember_factors(result.net, data.factors)
    elif not frozen:
        remember_unit(result.net, data.unit)
    context = replace(FitContext.of(trained, data, result.split), seed=request.seed)

    if frozen and not isinstance(data.X, Partitioned):
        identity = [data.X, data.weights, trained.network]
    elif result.key is not None:  # Training is not always repeatable, so the weights count too.
        identity = [result.key, result.net.module_.state_dict()]
    else:
        return result.net, context
    scope: list[Any] = [identity, data.kept, context.training.targets, trained.network.device]
    scope += [request.last_layer_name, data.holdout, data.X_val is not None and context.validation]
    scope += [data.exposure]
    if is_own_net(net):  # Its criterion, and the method, decide these.
        scope += [trained.link, trained.poisson, trained.network.link]
    return result.net, replace(context, memo=Memo(request.cache, scope))


def _trained_network(
    net: NeuralNet, encoding: Encoding, data: FitData, request: Request, frozen: bool
) -> TrainedNetwork:
    """Copy a net's module, given ``data`` with encoded rows."""
    fields = getattr(encoding, "fields", None)
    network = adapt(net, data.X, classifier=data.classifier, fields=fields)
    network.name_last_layer(request.last_layer_name)
    if data.classifier:  # Before its outputs are picked and sorted.
        read_outputs(net, network, data.X, data.y)
    targets = match_outputs(net, network, data.targets(), frozen=frozen)
    trained = TrainedNetwork(encoding, network, targets)
    if data.classifier:
        return trained
    meaning = read_outputs(net, network, data.X, data.y if data.kept is None else data.y[data.kept])
    if request.link_scale:
        link = LogLink() if meaning == "log rate" else IDENTITY
        return replace(trained, link=link, poisson=meaning != "mean")
    if meaning == "log rate":
        network.link = LogLink()
    return trained


def _prepare_builtin(
    net: Any, data: FitData, request: Request, frozen: bool
) -> tuple[TrainingResult, TrainedNetwork, FitData]:
    """A built-in net encodes raw rows, scales the targets, and measures its own errors."""
    require_table(data.X)
    result, encoded = TrainingResult(net, Split()), None
    if not frozen:
        kept, data = data.kept, data.positive()
        device = resolve_device(net.device, data.X)

        def fit() -> TrainingResult:
            nonlocal encoded
            fresh = clone(net)
            with seeded(request.seed, device), working_on(kept):
                encoded = fresh._fit_and_encode(data, trees=request.trees)
            return TrainingResult(fresh, Split())

        if (cache := request.training_cache) is None:
            result = fit()
        else:
            key = [as_key(data.X), data.y, data.weights, data.holdout, request.seed, device]
            key += [data.factors, request.trees]  # The factors tell which weights count rows.
            result = fit_once(net, key, cache, fit)

    fitted = result.net
    encoding = TableEncoding(fitted.encoder_)
    data = data.with_rows(encoding.of_training(data.X) if encoded is None else encoded)
    trained = _trained_network(fitted, encoding, data, request, frozen)
    folds = None if frozen else fitted._out_of_fold  # A frozen net's rows may not be these.
    if frozen and fitted._splits is not None:
        data, folds = fitted._splits.restored(data, fitted._out_of_fold)
    if not data.classifier:
        units = {"offset": fitted.target_offset_.copy(), "scale": fitted.target_scale_.copy()}
        trained = replace(trained, targets=replace(trained.targets, **units))
        module: Any = trained.network.module
        if request.link_scale:
            trained, module.link = replace(trained, link=module.link), IDENTITY
        elif folds is not None:
            folds = replace(folds, outputs=module.link(torch.from_numpy(folds.outputs)).numpy())
        if fitted.noise_module_ is not None:
            head = copy.deepcopy(fitted.noise_module_).eval().requires_grad_(False)
            trained = replace(trained, noise_features=NoiseFeatures((head.layer_name,), head))
    if request.trees and (partners := fitted.partners_) is not None:
        trained = replace(
            trained, partners=replace(partners, network=copy.deepcopy(partners.network))
        )
    trained = replace(trained, folds=folds, exposure=fitted.encoder_._layout.exposure)
    return result, trained, data


def _prepare_own(
    net: NeuralNet, data: FitData, request: Request, frozen: bool
) -> tuple[TrainingResult, TrainedNetwork, FitData]:
    """A user's net takes numbers, with class codes or targets as they are."""
    encoding, numbers = encode_for_own_net(request.owner, data.X)
    data, result = data.with_rows(numbers), TrainingResult(net, Split())
    if not frozen:
        result = _train_own(net, encoding, data, request)
        if data.classifier:  # So that it can be frozen and used again.
            result.net.trained_labels_ = data.targets().classes
    return result, _trained_network(result.net, encoding, data, request, frozen), data


def _train_own(
    template: NeuralNet, encoding: Encoding, data: FitData, request: Request
) -> TrainingResult:
    """Check an untrained clone, which is quick, and then train another."""
    warn_if_instance(template)
    network, failure, evidence, positive = None, None, [], data.positive()
    with seeded(request.seed, template.device):
        fresh = clone(template).initialize()
        try:
            untrained = _trained_network(fresh, encoding, positive, request, frozen=False)
            network = untrained.network
        except ForwardError as error:  # A callback may yet size the module from the data.
            failure = error
    if network is not None:
        # The net may hold rows out, so only a need that half of them would have is certain.
        half = Split(np.arange((len(positive.y) + 1) // 2))
        request.inspect(FitContext.of(untrained, replace(positive, X_val=None), half))
        sample = network.rows(positive.X).sample()
        with torch.no_grad():
            _require_loss_takes(fresh, network.run(sample.clone()))
        # The first weights and outputs catch whatever the code takes from elsewhere.
        evidence = [network.module.state_dict(), network(sample.clone())]
    X, y = _as_skorch_takes(fresh, network, positive, getattr(encoding, "fields", None))

    split, weights = _own_split(template, positive), positive.weights

    def recode(rows: Any, given: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        targets, shares = like_training(positive, rows, given)
        return _targets_as_skorch_takes(fresh, network, targets), shares

    def fit() -> TrainingResult:
        net = clone(template)
        with seeded(request.seed, template.device):
            try:
                return TrainingResult(net, fit_supervised(net, X, y, weights, split, recode))
            except (RuntimeError, TypeError, IndexError):
                if failure is None:
                    raise
                raise failure from failure.__cause__

    cache = request.training_cache
    if cache is None:
        return fit()
    key = [as_key(X), y, weights, split, request.seed, evidence]
    if template.train_split and not isinstance(template.train_split, ValidSplit):
        key += [data.targets(), data.unit, data.drops_wild]  # They decide what ``recode`` does.
    return fit_once(template, key, cache, fit)


def _own_split(net: NeuralNet, data: FitData) -> Split | None:
    """Return the split that replaces the net's own, as a user's net trains only once."""
    if data.holdout is None or (data.X_val is not None and not net.train_split):
        return None
    return Split(*data.holdout.single_split(data.y if data.classifier else None))


def warn_if_trained(template: Any) -> None:
    """Warn that a trained net is about to be cloned, and so loses its training."""
    initialized = isinstance(template, NeuralNet) and template.initialized_
    if initialized and (template.history or not is_own_net(template)):
        warnings.warn(
            "The net is already trained, but will be cloned and trained again. To use it as it "
            "is, wrap it in sklearn.frozen.FrozenEstimator.",
            stacklevel=3,
        )


def _require_loss_takes(net: NeuralNet, returned: Any) -> None:
    """Refuse a tuple or a dict that nothing takes apart on its way to one of torch's losses."""
    if trains_by_torchs_loss(net) and not isinstance(returned, torch.Tensor):
        raise ValueError(
            f"The module returned {type(returned).__name__}, and skorch hands all of it to the "
            "criterion. Override the net's get_loss, or pass a criterion that picks the prediction."
        )


def warn_if_instance(template: NeuralNet) -> None:
    """Warn that a module given as an instance carries its weights into every fit."""
    if isinstance(template.module, nn.Module) and not template.get_params_for("module"):
        warnings.warn(
            "The net holds a module instance, so its present weights are carried over into every "
            "fit. If they were trained on these rows, cross-validation leaks. Pass the module's "
            "class, or a function that builds it. To use a trained module as it is, pass "
            "sklaplace.nets.freeze(module) in place of the net.",
            stacklevel=3,
        )


def _as_skorch_takes(
    net: NeuralNet, network: Network | None, data: FitData, fields: Fields | None
) -> tuple[Any, np.ndarray]:
    """Give rows and targets the dtype and shape that the module and its loss expect."""
    X, floats = data.X, _floats(net)
    dtype = np.int64 if network is not None and network.dtype == torch.int64 else floats
    with np.errstate(over="ignore"):
        if fields is not None:
            X = as_arrays(
                fields.unpack(torch.tensor(X, device="cpu"), getattr(torch, floats.__name__))
            )
        elif sparse.issparse(X):
            X = sparse.csr_matrix(X, dtype=dtype)
        else:
            X = np.array(X, dtype=dtype, order="C")
    return X, _targets_as_skorch_takes(net, network, data.targets().encode(data.y))


def _targets_as_skorch_takes(net: NeuralNet, network: Network | None, y: np.ndarray) -> np.ndarray:
    """Do that for class codes, ``(n,)``, or values, ``(n, k)``."""
    if isinstance(net, NeuralNetBinaryClassifier):
        return y.astype(_floats(net))
    if network is None:
        return y.astype(np.int64 if y.ndim == 1 else _floats(net))
    if y.ndim == 1 and math.prod(network.output_shape) > 1:
        return y.astype(np.int64)
    return y.astype(_floats(net)).reshape(len(y), *network.output_shape)


def _floats(net: NeuralNet) -> type:
    return np.float64 if next(net.module_.parameters()).dtype == torch.float64 else np.float32
