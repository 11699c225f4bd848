"""A Gaussian process that corrects a network's logits."""

from typing import Any

from torch import Tensor

from sklaplace._base.classifier import GaussianClassifier
from sklaplace._checks import check_count
from sklaplace._methods.gp.fitting import Observed, fit_softmax, require_batches
from sklaplace._methods.gp.inference.kernels import Kernel
from sklaplace._methods.gp.inference.processes import Processes
from sklaplace._methods.gp.inference.schedule import Schedule
from sklaplace._methods.gp.residual import ResidualGP
from sklaplace._training.arithmetic import steady_arithmetic
from sklaplace._training.problem import Problem

_BATCH_SIZE = 256
_LEARNING_RATE = 0.1


class ResidualGPClassifier(ResidualGP, GaussianClassifier):
    """A Gaussian process classifier whose prior mean is a neural network's logits.

    The process corrects the logits, and gives them a variance. It is fitted variationally,
    without GPyTorch.

    Parameters
    ----------
    estimator : skorch net, FrozenEstimator or None, default=None
        A net to clone and train, a frozen one to use as it is, or ``None`` for
        :class:`~sklaplace.nets.TabularNetClassifier`.
    kernel, residuals
        As for :class:`ResidualGPRegressor`.
    n_inducing : int, default=64
        How many of the rows serve as inducing points.
    max_iter : int, default=200
        The number of steps in which the kernel is tuned.
    link, n_mc_samples, ood_score, random_state, memory, verbose
        As for :class:`LaplaceClassifier`.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels, in the order of the probabilities.
    estimator_, net_ : object
        The fitted form of ``estimator``, and the skorch net in it.
    n_inducing_, n_iter_ : int
        The inducing points in use, and the steps taken.
    link_ : str
        The link in use.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklaplace import ResidualGPClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> model = ResidualGPClassifier(kernel="dscs", max_iter=30).fit(X, y)
    >>> model.predict(X[[0, 60, 120]])
    array([0, 1, 2])
    >>> model.predict_proba(1e12 * X[:1]).round(2)
    array([[0.33, 0.33, 0.33]])
    """

    def __init__(
        self,
        estimator: Any = None,
        *,
        kernel: Any = "rio",
        residuals: str = "out_of_sample",
        n_inducing: int = 64,
        max_iter: int = 200,
        link: str = "auto",
        n_mc_samples: int = 512,
        ood_score: str = "confidence",
        random_state: Any = 0,
        memory: Any = "auto",
        verbose: int = 0,
    ) -> None:
        self.estimator = estimator
        self.kernel = kernel
        self.residuals = residuals
        self.n_inducing = n_inducing
        self.max_iter = max_iter
        self.link = link
        self.n_mc_samples = n_mc_samples
        self.ood_score = ood_score
        self.random_state = random_state
        self.memory = memory
        self.verbose = verbose

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_count("n_inducing", self.n_inducing)
        check_count("max_iter", self.max_iter)

    def _inspect(self, problem: Problem) -> None:
        k = problem.network.n_outputs
        require_batches(problem.training.weights, self.n_inducing, _BATCH_SIZE, k)

    def _condition(
        self, data: Observed, kernel: Kernel, noise: Tensor | None, seed: int
    ) -> tuple[Processes, Tensor | None]:
        schedule = Schedule(int(self.max_iter), _BATCH_SIZE, _LEARNING_RATE, seed)
        with steady_arithmetic():
            return fit_softmax(data, kernel, int(self.n_inducing), schedule), None
