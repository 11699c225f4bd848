"""The reader of format 1, whose pickles name the private modules and classes of that release.

An import finder supplies the old modules. A class that only moved is found by its tag. One that was
reshaped loads as a holder of its attributes, and is converted. The tables here are frozen.
"""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from sklaplace._saving.tags import BY_TAG, TAGS

_MODULES = {
    "_bridge": "adapter saving sklearn_kernel",
    "_core": (
        "blocks centroids curvature evidence fields gaussian jacobians likelihoods logits "
        "moments neighbors network noise spline surprise swag"
    ),
    "_core.gp": "kernels points posterior",
    "_core.structures": "diagonal full kernel kronecker",
    "_estimators": "approximation base duq icla laplace map rgpr swag targets",
    "_estimators.ensemble": "classifier members regressor",
    "_estimators.gp": "deep_kernel residual_classifier residual_regressor sample svgp",
    "_estimators.novelty": "conformal detector features hidden inputs methods named scorer",
    "datasets": "_images _outliers _uci",
    "metrics": "_calibration _classification _detection _regression",
    "nets": "_classifier _embedding _kernel_nets _module _noise _penalties _regressor _sam",
    "plots": "_bands _coverage _detection _embedding _ray _rejection _reliability _search",
    "preprocessing": "_encoder",
}

#: Each private name that is still the same class or function, with its tag.
_MOVED = """
Dense=block.dense Factored=block.factored Layer=layer Layout=layout Readout=readout Moments=moments
Extremes=extremes Curvature=laplace.curvature Hyperparameters=laplace.hyperparameters
Approximation=laplace.approximation Diagonal=structure.diagonal Flat=structure.flat
Full=structure.full FunctionSpace=structure.kernel Kronecker=structure.kronecker
LowRankCovariance=structure.swag Summary=rgpr.summary KernelModel=duq.model KernelLoss=duq.loss
TableFeatures=duq.features _Batches=duq.batches restarted=ensemble.restarted
SklearnKernel=gp.sklearn_kernel Part=gp.part Sum=gp.sum Scaling=gp.scaling
InputPoints=gp.input_points FeaturePoints=gp.feature_points Prior=gp.prior Process=gp.process
Calibration=novelty.calibration Reader=novelty.reader InputSpace=novelty.input_space
Mahalanobis=novelty.mahalanobis Neco=novelty.neco NearestNeighbors=novelty.knn View=novelty.view
Combination=novelty.combination by_name=novelty.by_name Scorer=novelty.scorer
Neighborhood=novelty.neighborhood AveragedMembers=tabular.members NoiseHead=tabular.noise_head
Posterior=gp.processes LeftOut=gp.leave_one_out Head=duq.head RampEmbedding=tabular.encoding
Field=field Fields=fields Labels=labels Categorical=likelihood.categorical Noise=likelihood.noise
LogLinear=noise.log_linear Surprise=surprise restore=format1.restore
Latent=latent Uncertainty=uncertainty
"""

#: The private attributes that estimators had: all Gaussian ones, and each method besides.
_PRIVATE = {
    "": "_adapter _fields _labels _likelihood _n_tuned _reader _row_shape _settings _targets",
    "Laplace": "_curvature _folded _hyperparameters _key _outputs _surprise _n_rows",
    "ICLA": "_curvature _folded _hyperparameters _key _outputs _surprise _fisher",
    "SWAG": "_curvature _folded _hyperparameters _key _outputs _surprise",
    "MAP": "_surprise",
    "RGPR": "_features kernel_variance_",
    "SVGP": "_left_out _points _posterior _surprise _encoder",
    "DeepKernel": "_left_out _points _posterior _surprise",
    "ResidualGP": "_left_out _points _posterior _surprise _encoder _model",
    "DUQ": "_encoder _kernels",
    "NoveltyDetector": "_calibration _scorer",
}


def _new(tag: str, /, **attributes: Any) -> Any:
    value = object.__new__(BY_TAG[tag])
    vars(value).update(attributes)
    return value


def _holder(convert: Callable[..., Any]) -> type:
    """Return a class whose instances, once unpickled, turn into what ``convert`` makes of them."""

    class Holder:
        def __setstate__(self, state: dict[str, Any]) -> None:
            converted = convert(**state)
            vars(self).update(vars(converted))
            self.__class__ = type(converted)

    return Holder


def _network(numbers_per_row: int, **state: Any) -> Any:
    network = _new("network")
    network.__setstate__({**state, "memory_per_row": numbers_per_row})
    return network


def _values(offset: Any, scale: Any, count: float, mean: Any, variance: Any) -> Any:
    parts = {"count": count, "mean": mean, "squares": count * variance}
    tensors = {k: torch.tensor(v, dtype=torch.float64, device="cpu") for k, v in parts.items()}
    return _new("values", offset=offset, scale=scale, moments=_new("moments", **tensors))


_RESHAPED: dict[str, Callable[..., Any]] = {
    "Network": _network,
    "Values": _values,
    "Gaussian": lambda spread, **rest: _new("gaussian", covariance=spread, **rest),
    "NoiseFeatures": lambda taps, head: _new("noise.features", layer_names=taps, head=head),
    "SplineFeatures": lambda taps, **rest: _new("rgpr.features", layer_names=taps, **rest),
    "HiddenLayer": lambda owner, encoder, tap, width: _new(
        "novelty.hidden_layer",
        trained=_with_encoder(owner._model.trained, encoder),
        name=tap,
        width=width,
    ),
}


def _find(name: str) -> Any:
    """Return what an old module's attribute is now. No two of them had the same name."""
    if name in _RESHAPED:
        return _holder(_RESHAPED[name])
    tags = dict(pair.split("=") for pair in _MOVED.split())
    tags |= {tag.rpartition(".")[2]: tag for tag in BY_TAG if tag.startswith("sklaplace.")}
    if name in tags:
        return BY_TAG[tags[name]]
    if name in ("Adapter", "check_version"):
        return SimpleNamespace if name == "Adapter" else int
    raise AttributeError(f"Format 1 has no {name!r}.")


class _Finder:
    """Comes last on ``sys.meta_path``, and so is asked only for modules that are gone."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        old = name.removeprefix("sklaplace.")
        package, _, leaf = old.rpartition(".")
        if old == name or not (old in _MODULES or leaf in _MODULES.get(package, "").split()):
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = _find


sys.meta_path.append(_Finder())


def migrated(estimator: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Return an estimator's attributes as format 2 has them. Those inside it are converted."""
    ours = next(kind for kind in type(estimator).__mro__ if kind in TAGS).__name__
    if (method := ours.removesuffix("Classifier").removesuffix("Regressor")) not in _PRIVATE:
        return _encoder(state) if "_kinds" in state else state  # Or an ensemble, or a built-in net.
    private = f"{_PRIVATE['']} {_PRIVATE[method]}".split()
    rest = {name: value for name, value in state.items() if name not in private}
    state = {name: value for name, value in state.items() if name[0] != "_" or name in private}
    if "_scorer" in state:
        named = state["_fields"] and _new("encoding.named", fields=state["_fields"])
        parts = {"scorer": state["_scorer"], "calibration": state["_calibration"]}
        model = _new("novelty.detector", named=named, **parts)
    elif "_kernels" in state:  # DUQ
        plain = state["_kernels"]._model
        trained = _with_encoder(plain.trained, state["_encoder"])
        model = _new("model", **vars(plain) | {"trained": trained})
    elif "_adapter" in state:
        model = _model(type(estimator).__name__, state)
    else:  # It is not fitted.
        return rest
    return rest | {"_model": model}


def _encoder(state: dict[str, Any]) -> dict[str, Any]:
    names = ["kinds", "had_gaps", "quantities", "center", "scale", "vocabularies", "indicated"]
    layout = BY_TAG["encoder.layout"](**{name: state.pop(f"_{name}") for name in names})
    del state["_origin"], state["_numeric_mask"]
    return state | {"_layout": layout}


def _with_encoder(trained: Any, encoder: Any) -> Any:
    table = {} if encoder is None else {"encoding": _new("encoding.table", encoder=encoder)}
    return _new("trained_network", **vars(trained) | table)


def _model(owner: str, state: dict[str, Any]) -> Any:
    old, n_tuned = SimpleNamespace(**state), state.get("_n_tuned")
    rest = {"settings": state.get("_settings", {}), "n_tuned": n_tuned}
    if "_features" in state:  # RGPR
        base = old.estimator_
        base = (base.estimator if type(base) is BY_TAG["sklearn.FrozenEstimator"] else base)._model
        parts = {"features": old._features, "kernel_variance": old.kernel_variance_}
        posterior = _new(
            "posterior.rgpr", network=base.trained.network, base=base.posterior, **parts
        )
        return _new(TAGS[type(base)], **vars(base) | rest | {"posterior": posterior})

    network, likelihood = old._adapter.network, old._likelihood
    network.dtype, network.device = old._adapter.dtype, old._adapter.device
    if getattr(likelihood, "shape", None) is not None:  # Noise that varies.
        count = old._targets.moments.count.to(network.device)
        mean = likelihood.level.new_tensor(old.noise_ / old._targets.scale) ** 2 / likelihood.level
        ratios = _new("moments", count=count, mean=mean, squares=0 * mean)
        likelihood = _new("likelihood.noise", **vars(likelihood) | {"ratios": ratios})
    parts = {"encoding": _encoding(owner, state), "network": network, "targets": old._targets}
    tag, own = _posterior(state)
    posterior = _new(tag, network=network, surprise=old._surprise or _new("surprise"), **own)
    trained = _new("trained_network", **parts)
    return _new("model", trained=trained, posterior=posterior, likelihood=likelihood, **rest)


def _encoding(owner: str, state: dict[str, Any]) -> Any:
    encoder, net = state.get("_encoder"), state.get("_reader") or state.get("net_")
    if state.get("_model") is not None:
        parts = {"model": state["_model"], "targets": state["_targets"]}
        return _new("encoding.regressor", encoder=encoder, **parts)
    builtin = tuple(kind for tag, kind in BY_TAG.items() if ".TabularNet" in tag)
    if encoder is not None or isinstance(net, builtin):
        return _new("encoding.table", encoder=encoder or vars(net)["encoder_"])
    if state.get("_fields"):
        return _new("encoding.named", fields=state["_fields"])
    parts = {"labels": state["_labels"], "names": state.get("feature_names_in_")}
    return _new("encoding.numeric", owner=owner, shape=state["_row_shape"], **parts)


def _posterior(state: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return the posterior's tag, and its attributes but for the network and the surprise."""
    old = SimpleNamespace(**state)
    if "_posterior" in state:
        parts = {"points": old._points, "processes": old._posterior, "left_out": old._left_out}
        return "posterior.gp", parts
    if "_curvature" not in state:
        return "posterior.point", {}
    parts = {"curvature": old._curvature, "likelihood": old._folded, "key": "format 1"}
    parts |= {"at": old._hyperparameters, "outputs": state.get("_outputs")}
    if "_fisher" in state:
        return "posterior.icla", parts | {"fisher": old._fisher}
    if "_n_rows" not in state:
        return "posterior.linearized", parts
    names = {"subset": old.subset_of_weights_, "structure": old.hessian_structure_}
    return "posterior.laplace", parts | {
        "approximation": _new("laplace.approximation", kind=old._curvature.kind, **names),
        "n_rows": old._n_rows,
        "fit_noise": isinstance(state.get("noise"), str),
    }
