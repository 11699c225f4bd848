"""SWA-Gaussian (Maddox, Garipov, Izmailov, Vetrov and Wilson, arXiv 1902.02476)."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from sklaplace._base.classifier import GaussianClassifier
from sklaplace._base.estimator import GaussianEstimator, Inference
from sklaplace._base.regressor import GaussianRegressor
from sklaplace._checks import check_count, check_option, check_positive_or
from sklaplace._data.memory import require_memory, total_memory
from sklaplace._likelihoods.base import Scorer
from sklaplace._methods.laplace.approximation import choose
from sklaplace._methods.laplace.curvature import Curvature
from sklaplace._methods.laplace.evidence import Hyperparameters
from sklaplace._methods.laplace.posterior import LinearizedPosterior, cache_key
from sklaplace._methods.swag.covariance import Average, at_the_mean, average_iterates
from sklaplace._methods.swag.iterates import SGDSchedule
from sklaplace._network.jacobians import WeightLayout
from sklaplace._training.arithmetic import steady_arithmetic
from sklaplace._training.cache import Memo
from sklaplace._training.context import FitContext
from sklaplace._training.seeding import seeded

_LEAST = {"rank": 0, "n_iterates": 2, "steps_per_iterate": 1, "batch_size": 2}
_MOST_JACOBIAN_ROWS = 2000  # Jacobians are taken on the tuning rows alone.
_WORKING_COPIES = 10  # Of the weights, beside the low-rank part.


class _SWAG(GaussianEstimator):
    _takes_trees = False

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_option("subset_of_weights", self.subset_of_weights, ("auto", "last_layer", "all"))
        for name in ("covariance_scale", "learning_rate"):
            check_positive_or(name, getattr(self, name), ("auto",))
        for name, least in _LEAST.items():
            check_count(name, getattr(self, name), least=least)

    def _schedule(self, context: FitContext) -> SGDSchedule:
        return SGDSchedule(
            None if isinstance(self.learning_rate, str) else float(self.learning_rate),
            int(self.batch_size),
            int(self.n_iterates),
            int(self.steps_per_iterate),
            int(min(self.rank, self.n_iterates)),
            redraw=context.trained.encoding.raw,  # A built-in net.
        )

    def _inspect(self, context: FitContext) -> None:
        self._choose(context)

    def _choose(self, context: FitContext) -> tuple[str, WeightLayout]:
        """Resolve ``subset_of_weights``, and refuse what cannot fit in memory."""
        few = context.training.take(np.arange(min(len(context.training), _MOST_JACOBIAN_ROWS)))
        context = replace(context, training=few, memo=Memo())
        approximation = choose(context, self.subset_of_weights, "diag")
        layout, network = context.layout(approximation.subset), context.network
        n_vectors = 1 if layout.output_only else network.n_outputs
        fixed = 8 * (_WORKING_COPIES * layout.size + layout.memory_per_row(network, n_vectors))
        rank, available = self._schedule(context).rank, total_memory(few.rows.device)
        most = int((available / 2 - fixed) // (16 * layout.size))
        remedies = [f"rank={most}"] * (most >= 0)
        remedies += ["subset_of_weights='last_layer'"] * (approximation.subset == "all")
        what = f"SWAG of rank {rank} over {layout.size:,} weights"
        remedy = f"Use {' or '.join(remedies) or 'a smaller network'}"
        require_memory(fixed + 16 * rank * layout.size, available, what, remedy)
        return str(approximation.subset), layout

    def _infer(self, context: FitContext) -> Inference:
        key = ("swag", self.subset_of_weights, self._schedule(context), context.seed)
        self.subset_of_weights_, average = context.memo(key, lambda: self._run_sgd(context))
        moved = at_the_mean(context, average, key, self._training_likelihood)

        # The covariance's multiplier is tuned as the prior precision that is its reciprocal.
        likelihood, fit_noise, cross_validated = self._estimate_likelihood(moved)
        curvature, name = Curvature(average.covariance), cache_key("iterates", likelihood)
        posterior = LinearizedPosterior(moved.network, curvature, likelihood, name)
        prior = None if isinstance(self.covariance_scale, str) else 1 / float(self.covariance_scale)
        if prior is None or fit_noise:
            options = {"prior": prior, "fit_noise": fit_noise, "anchor": None if prior else 1.0}
            at = posterior.tune(moved, cross_validated, **options)
        else:
            at = Hyperparameters(prior)
        self.learning_rate_, self.covariance_scale_ = average.learning_rate, 1 / at.prior
        posterior = posterior.with_hyperparameters(at, moved)
        return Inference(moved, posterior, likelihood.scaled(at.noise))

    def _retune(self, context: FitContext, posterior: Any, scorer: Scorer) -> Inference | None:
        if not isinstance(self.covariance_scale, str):
            return None
        posterior = posterior.retuned(context, scorer, anchor=1.0)
        self.covariance_scale_ = 1 / posterior.at.prior
        return Inference(context, posterior, posterior.likelihood.scaled(posterior.at.noise))

    def _run_sgd(self, context: FitContext) -> tuple[str, Average]:
        """Return the subset of the weights that moved, and the iterates' Gaussian."""
        (subset, layout), schedule = self._choose(context), self._schedule(context)
        network, training, seed = context.network, context.training, context.seed
        with (
            seeded(seed, network.device),
            steady_arithmetic() if schedule.redraw else nullcontext(),
        ):
            likelihood = self._training_likelihood(context)
            return subset, average_iterates(network, layout, training, likelihood, schedule, seed)


class SWAGClassifier(_SWAG, GaussianClassifier):
    """A neural network classifier with a Gaussian fitted to the iterates of SGD.

    From the trained weights, SGD runs on at a constant rate, on a private copy. Predictions come
    from the network at the iterates' mean, linearised under their covariance. For a built-in
    network, which would overfit, SGD's targets are drawn from that network's own predictions.

    Parameters
    ----------
    estimator : skorch net, FrozenEstimator or None, default=None
        A net to clone and train, a frozen one to start from, which is never changed, or ``None``
        for :class:`~sklaplace.nets.TabularNetClassifier`.
    subset_of_weights : {"auto", "last_layer", "all"}, default="auto"
        The weights that SGD moves. ``"auto"`` takes all of them where their Jacobians are cheap.
    rank : int, default=20
        How many of the last iterates make the low-rank half of the covariance. With 0, the
        covariance is diagonal.
    covariance_scale : float or "auto", default="auto"
        Multiplies the covariance; 1 leaves it as SGD made it. ``"auto"`` minimises the
        out-of-sample negative log-likelihood, leaning to 1 where the rows cannot tell.
    learning_rate : float or "auto", default="auto"
        For SGD with momentum 0.9 on the mean negative log-likelihood. ``"auto"`` sets it from the
        loss's curvature, and lowers it if the loss climbs.
    n_iterates : int, default=30
        How many iterates are collected.
    steps_per_iterate : int, default=20
        The steps of SGD between them.
    batch_size : int, default=32
        The rows in a step.
    link, n_mc_samples, ood_score, last_layer_name, class_weight, cv, random_state, memory, verbose
        As for :class:`LaplaceClassifier`. The iterates are cached along with the network.

    Attributes
    ----------
    estimator_, net_ : object
        The fitted form of ``estimator``, and the skorch net in it, with the weights that SGD
        started from.
    covariance_scale_, learning_rate_ : float
        The values arrived at.
    classes_, subset_of_weights_, link_
        As for :class:`LaplaceClassifier`.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklaplace import SWAGClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> SWAGClassifier(n_iterates=10).fit(X, y).predict(X[[0, 60, 120]])
    array([0, 1, 2])
    """

    def __init__(
        self,
        estimator: Any = None,
        *,
        subset_of_weights: str = "auto",
        rank: int = 20,
        covariance_scale: float | str = "auto",
        learning_rate: float | str = "auto",
        n_iterates: int = 30,
        steps_per_iterate: int = 20,
        batch_size: int = 32,
        link: str = "auto",
        n_mc_samples: int = 512,
        ood_score: str = "confidence",
        last_layer_name: str | None = None,
        class_weight: Any = None,
        cv: Any = None,
        random_state: Any = 0,
        memory: Any = "auto",
        verbose: int = 0,
    ) -> None:
        self.estimator = estimator
        self.subset_of_weights = subset_of_weights
        self.rank = rank
        self.covariance_scale = covariance_scale
        self.learning_rate = learning_rate
        self.n_iterates = n_iterates
        self.steps_per_iterate = steps_per_iterate
        self.batch_size = batch_size
        self.link = link
        self.n_mc_samples = n_mc_samples
        self.ood_score = ood_score
        self.last_layer_name = last_layer_name
        self.class_weight = class_weight
        self.cv = cv
        self.random_state = random_state
        self.memory = memory
        self.verbose = verbose


class SWAGRegressor(_SWAG, GaussianRegressor):
    """A neural network regressor with a Gaussian fitted to the iterates of SGD.

    SGD moves most in the directions that the training rows excite, so the latent variance can be
    lower on odd rows than on ordinary ones. Do not use ``score_samples`` to find outliers that lie
    within the columns' ranges: :class:`LaplaceRegressor` does that well.

    Parameters
    ----------
    estimator : skorch net, FrozenEstimator or None, default=None
        A net to clone and train, a frozen one to start from, which is never changed, or ``None``
        for :class:`~sklaplace.nets.TabularNetRegressor`.
    subset_of_weights, rank, covariance_scale, n_iterates, steps_per_iterate, batch_size
        As for :class:`SWAGClassifier`.
    learning_rate : float or "auto", default="auto"
        As for :class:`SWAGClassifier`. The loss is half the squared error over the noise variance,
        so a close fit needs a far smaller rate than the mean squared error would.
    noise : float, array of shape (n_targets,) or str, default="auto"
        As for :class:`MAPRegressor`. Its size is tuned together with ``covariance_scale``.
    last_layer_name, cv, random_state, memory, verbose
        As for :class:`LaplaceClassifier`.
    distribution, target_bounds, drop_wild_targets
        As for :class:`LaplaceRegressor`.

    Attributes
    ----------
    estimator_, net_, covariance_scale_, learning_rate_, subset_of_weights_
        As for :class:`SWAGClassifier`.
    noise_, noise_model_
        As for :class:`LaplaceRegressor`.
    distribution_, target_bounds_
        As for :class:`LaplaceRegressor`.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklaplace import SWAGRegressor
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = SWAGRegressor(n_iterates=10).fit(X[:300], y[:300])
    >>> low, high = model.predict_interval(X[300:], coverage=0.9).T
    >>> bool(((low <= y[300:]) & (y[300:] <= high)).mean() > 0.85)
    True
    """

    def __init__(
        self,
        estimator: Any = None,
        *,
        subset_of_weights: str = "auto",
        rank: int = 20,
        covariance_scale: float | str = "auto",
        learning_rate: float | str = "auto",
        n_iterates: int = 30,
        steps_per_iterate: int = 20,
        batch_size: int = 32,
        noise: Any = "auto",
        last_layer_name: str | None = None,
        distribution: str = "auto",
        target_bounds: Any = "auto",
        drop_wild_targets: bool = True,
        cv: Any = None,
        random_state: Any = 0,
        memory: Any = "auto",
        verbose: int = 0,
    ) -> None:
        self.estimator = estimator
        self.subset_of_weights = subset_of_weights
        self.rank = rank
        self.covariance_scale = covariance_scale
        self.learning_rate = learning_rate
        self.n_iterates = n_iterates
        self.steps_per_iterate = steps_per_iterate
        self.batch_size = batch_size
        self.noise = noise
        self.last_layer_name = last_layer_name
        self.distribution = distribution
        self.target_bounds = target_bounds
        self.drop_wild_targets = drop_wild_targets
        self.cv = cv
        self.random_state = random_state
        self.memory = memory
        self.verbose = verbose
