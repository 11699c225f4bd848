"""The steps of ``fit`` that every Gaussian estimator takes."""

from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
from sklearn.frozen import FrozenEstimator
from sklearn.utils import Tags, get_tags
from skorch import NeuralNet

from sklaplace._base.model import Model
from sklaplace._base.posterior import Posterior
from sklaplace._base.reference_row import ReferenceRow
from sklaplace._base.shared_error import StandIn, fit_shared_error
from sklaplace._base.wrapper import Wrapper
from sklaplace._checks import resolve_seed
from sklaplace._data.fit_data import FitData
from sklaplace._data.time_units import remember_unit
from sklaplace._likelihoods.base import Likelihood, LikelihoodEstimate, LikelihoodModel, Scorer
from sklaplace._saving.tags import saved
from sklaplace._training.builtin import BuiltinNet, builtin_setting
from sklaplace._training.cache import open_cache
from sklaplace._training.class_weights import refuse_reweighting, weigh_classes
from sklaplace._training.context import FitContext
from sklaplace._training.fitting import Request, train
from sklaplace._training.frozen import refuse_unwrapped, without_splits
from sklaplace._training.known_splits import KnownSplits
from sklaplace._unwrap import thaw


@saved("latent")
class Latent(NamedTuple):
    """The Gaussian over the outputs: ``mean`` and ``variance``, each ``(n, k)``."""

    mean: np.ndarray
    variance: np.ndarray


@saved("uncertainty")
class Uncertainty(NamedTuple):
    """``total`` uncertainty: the noise in the data, plus what the model does not know."""

    total: np.ndarray
    aleatoric: np.ndarray
    epistemic: np.ndarray


class Inference(NamedTuple):
    """What a method returns. Its ``context`` is the one it got, unless it moved the weights."""

    context: FitContext
    posterior: Posterior
    likelihood: LikelihoodModel


class GaussianEstimator(Wrapper):
    """An estimator that puts a Gaussian on a network's outputs. Once fitted, it has a ``Model``.

    A task (classification or regression) supplies the likelihood and the public predictions.
    A method supplies ``_infer``, and sets the fitted attributes that are its own.
    """

    _builtin_type: ClassVar[type[NeuralNet]]
    #: Whether the method trains outputs of its own, even on a frozen net.
    _learns_outputs: ClassVar[bool] = False
    #: Whether it can work on a built-in regressor's outputs before their link.
    _link_scale: ClassVar[bool] = True
    #: Whether its means are the network's, which trees can then be added to.
    _takes_trees: ClassVar[bool] = True
    _model: Model

    def _fit(self, data: FitData) -> FitContext:
        self._check_parameters()
        self._check_targets(data)
        data = self._weigh_classes(data)
        seed, repeatable = resolve_seed(self.random_state)
        cache, last_layer_name = open_cache(self.memory), getattr(self, "last_layer_name", None)
        name = type(self).__name__
        request = Request(
            name,
            seed,
            repeatable,
            cache,
            last_layer_name,
            self._inspect,
            self._link_scale,
            self._takes_trees,
        )

        split = self._split(data.loaded(lazily=self._sums_rows()), seed, self.cv)
        context = self._train(split, request)
        context, posterior, likelihood = self._infer(context)
        likelihood = likelihood.measured(context.network, context.training)
        remember_unit(self, data.unit)
        self._store(
            context, self._finish(self._assemble(context, posterior, likelihood), context, data)
        )
        return context

    def _check_parameters(self) -> None:
        """Refuse bad parameters, before any work is done."""

    def _check_targets(self, data: FitData) -> None:
        """Refuse targets that the parameters rule out, before any work is done."""

    def _weigh_classes(self, data: FitData) -> FitData:
        """Put the classes' weights into the rows'."""
        if isinstance(self.estimator, FrozenEstimator) and not self._learns_outputs:
            refuse_reweighting(self.class_weight)
        return weigh_classes(data, self.class_weight, self.estimator)

    def _inspect(self, context: FitContext) -> None:
        """Refuse a network that cannot serve, given a context in which it is not yet trained."""

    def _split(self, data: FitData, seed: int, cv: Any) -> FitData:
        """Decide which rows are held out. Without a ``cv``, a built-in net's counts."""
        if isinstance(self.estimator, FrozenEstimator):
            return without_splits(data, cv, builtin_setting(thaw(self.estimator), "_splits"))
        return data.split_by(builtin_setting(self.estimator, "cv") if cv is None else cv, seed)

    def _train(self, data: FitData, request: Request) -> FitContext:
        """Get the trained network, with the rows encoded for it."""
        frozen = isinstance(self.estimator, FrozenEstimator)
        self.net_, context = train(self._net(), data, request, frozen=frozen)
        self.estimator_ = self.estimator if frozen else self.net_
        return context

    def _infer(self, context: FitContext) -> Inference:
        """Fit the posterior, starting from ``_estimate_likelihood``."""
        raise NotImplementedError

    def _estimate_likelihood(self, context: FitContext) -> LikelihoodEstimate:
        """Return the likelihood that the parameters ask for, as far as the network alone tells."""
        raise NotImplementedError

    def _training_likelihood(self, context: FitContext) -> Likelihood:
        """Return the likelihood under which to train the network further, on the training rows."""
        return self._estimate_likelihood(context).model.at(context.network, context.training.rows)

    def _retune(self, context: FitContext, posterior: Any, scorer: Scorer) -> Inference | None:
        """Tune the posterior again under another noise model, if anything in it is tuned."""
        return None

    def _assemble(
        self, context: FitContext, posterior: Posterior, likelihood: LikelihoodModel
    ) -> Model:
        """Return the model, without the rows."""
        trained = replace(context.trained, folds=None, noise_features=None)
        return Model(trained, posterior, likelihood, typical=self._reference_row(context))

    def _store(self, context: FitContext, model: Model) -> None:
        """Measure the error that the model's rows share, keep it, and show its attributes."""
        earlier = self._model.shared_error if self.__sklearn_is_fitted__() else None
        shared = fit_shared_error(model, context, earlier, self._stand_in())
        self._model = replace(model, shared_error=shared)
        self._show(model.attributes())

    def _stand_in(self) -> StandIn:
        """Say what the shared error is measured on, if no rows are held out. It follows tuning.

        A method with none of these parameters, such as a Gaussian process, always leaves rows out.
        """
        names = ("prior_precision", "covariance_scale", "kernel_variance")
        sizes = {str(getattr(self, name)) for name in names if hasattr(self, name)}
        tuned = not sizes or sizes & {"auto", "nll", "ood"}
        learns_noise = isinstance(getattr(self, "noise", None), str)
        return "leave-one-out" if tuned or learns_noise else "training rows"

    def _reference_row(self, context: FitContext) -> ReferenceRow | None:
        """Describe the ordinary rows, those of an earlier ``partial_fit`` among them."""
        encoding, fitted = context.trained.encoding, self.__sklearn_is_fitted__()
        new = context.memo("typical row", lambda: ReferenceRow.of(encoding, context.training))
        earlier = self._model.typical if fitted else None
        return earlier.joined(new, blend=encoding.raw) if earlier and new else new

    def _finish(self, model: Model, context: FitContext, data: FitData) -> Model:
        """Complete the model with whatever the task fits after the posterior."""
        return model

    def _finish_more(self, model: Model, context: FitContext, data: FitData) -> Model:
        """Do the same after rows have been added. The estimator still has the earlier model."""
        return model

    def _context_for(self, data: FitData, splits: KnownSplits | None = None) -> FitContext:
        """Encode rows for the fitted model, taking them to be its training rows.

        Given its ``_known_splits``, they are held out as they were in ``fit``.
        """
        trained, data = self._model.trained, data.loaded(lazily=self._sums_rows())
        data = data.weighted_by(trained.targets.factors) if data.classifier else data
        data = data.with_rows(trained.encoding.of_training(data.X))
        if splits is not None:
            data, folds = splits.restored(data, self.net_._out_of_fold)
            trained = replace(trained, folds=folds)
        return FitContext.of(trained, data)

    def _known_splits(self) -> KnownSplits | None:
        """Return those of a built-in net, if the fitted model still has that net's outputs."""
        return builtin_setting(self.net_, "_splits") if self._takes_trees else None

    def _sums_rows(self) -> bool:
        """Tell whether fitting only sums over the rows, which then need not come all at once."""
        return False

    def _net(self) -> NeuralNet:
        """Return the skorch net that ``estimator`` stands for."""
        if self.estimator is None:
            return self._builtin_type()
        refuse_unwrapped(self.estimator)
        net = thaw(self.estimator)
        if not isinstance(net, NeuralNet):
            raise ValueError(
                "estimator must be a skorch net, a FrozenEstimator of a trained one, or None; got "
                f"{type(net).__name__}. Pass a trained torch module as nets.freeze(module), and "
                "put preprocessing before this estimator in a Pipeline."
            )
        self._require_same_task(net)
        if isinstance(net, BuiltinNet) and not self._takes_trees:
            net._refuse_to_move(type(self).__name__)
        return net

    def __sklearn_tags__(self) -> Tags:
        tags: Tags = super().__sklearn_tags__()
        inner = self._builtin_type() if self.estimator is None else thaw(self.estimator)
        if isinstance(inner, BuiltinNet | GaussianEstimator):
            tags.input_tags = get_tags(inner).input_tags
        else:
            tags.input_tags.sparse = tags.input_tags.three_d_array = True
        return tags
