"""A Gaussian process on a model's residuals: Blight and Ott's method, RIO and GP-DSCS."""

from dataclasses import replace
from functools import partial

from sklearn.base import clone
from sklearn.gaussian_process import kernels
from torch import Tensor

from sklaplace._checks import check_option
from sklaplace._data.encoding import COUNTS
from sklaplace._data.memory import require_memory, total_memory
from sklaplace._likelihoods.links import log_softmax
from sklaplace._methods.gp.estimator import FittedGP, ProcessEstimator
from sklaplace._methods.gp.fitting import ProcessData
from sklaplace._methods.gp.inference.kernels import Kernel, Part, SklearnKernel, Sum
from sklaplace._methods.gp.inference.points import InputPoints, Scaling, locate
from sklaplace._methods.gp.inference.processes import Processes
from sklaplace._methods.gp.posterior import Sample
from sklaplace._methods.rgpr.spline import fit_spline_features
from sklaplace._network.layers import code_columns
from sklaplace._training.context import FitContext

_KERNELS = ("rio", "rbf", "matern", "dscs")


class ResidualGP(ProcessEstimator):
    """Chooses the residuals and the kernel. A task supplies ``_condition``."""

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_option("residuals", self.residuals, ("out_of_sample", "training"))
        if not isinstance(self.kernel, kernels.Kernel):
            if not (isinstance(self.kernel, str) and self.kernel in _KERNELS):
                raise ValueError(
                    f"kernel must be one of {', '.join(map(repr, _KERNELS))}, or a scikit-learn "
                    f"kernel; got {self.kernel!r}."
                )
            return
        parts = [self.kernel, *self.kernel.get_params().values()]
        if any(isinstance(part, kernels.WhiteKernel) for part in parts):
            raise ValueError("Take the WhiteKernel out of kernel: the likelihood has the noise.")

    def _condition(
        self, data: ProcessData, kernel: Kernel, noise: Tensor | None, seed: int
    ) -> tuple[Processes, Tensor | None]:
        """Return the posterior, and a regression's noise variances."""
        raise NotImplementedError

    def _learn(self, context: FitContext, noise: Tensor | None) -> tuple[FittedGP, Sample]:
        sample, numeric = self._sample(context), self._numeric(context)

        def learn(read_outputs: bool) -> tuple[FittedGP, Sample]:
            points, data = self._observe(context, sample, numeric, read_outputs)
            kernel = self._kernel(int(numeric.sum()), data.z.shape[1])
            condition = partial(self._condition, kernel=kernel, noise=noise, seed=context.seed)
            posterior, level = condition(data)
            if data.splits():
                left_out, rows = data.out_of_fold(lambda some: condition(some)[0])
            else:
                left_out, rows = data.left_out(posterior, level, context.seed)
            return FittedGP(points, posterior, left_out), rows

        found = learn(self.kernel == "rio")
        estimated = sample.outputs is not None and context.trained.folds is None
        if (
            self.kernel == "rio"
            and estimated
            and bool(numeric.any())
            and _leaks_targets(context, *found)
        ):
            return learn(False)
        return found

    def _sample(self, context: FitContext) -> Sample:
        """Return the rows whose residuals are modelled."""
        if self.residuals == "out_of_sample":
            if context.validation is not None:
                return Sample.of(context.validation, context.own_columns)
            if context.own_columns is None:  # A frozen regressor has no held-out predictions.
                return Sample.of(context.held_out, None)
        return Sample.of(context.training, context.own_columns)

    def _observe(
        self, context: FitContext, sample: Sample, numeric: Tensor, read_outputs: bool
    ) -> tuple[InputPoints, ProcessData]:
        network, examples, d = context.network, sample.examples, int(numeric.sum())
        what = f"A kernel on {len(examples):,} rows of {d:,} numbers"
        remedy = "Pass fewer rows as X_val, or use a deep kernel estimator"
        require_memory(4 * 8 * len(examples) * d, total_memory(numeric.device), what, remedy)

        outputs = network.outputs(examples.rows) if sample.outputs is None else sample.outputs
        points = InputPoints(numeric)
        if not context.trained.encoding.raw:  # An encoded table is on one scale already.
            found = fit_spline_features(network, context.training, (), numeric)
            points = replace(points, inputs=Scaling(found.means[0], found.scales[0]))
        if read_outputs:
            points = replace(points, outputs=Scaling.of(outputs, examples.weights))
        means, z = locate(points, network, examples.rows, outputs)
        return points, ProcessData.of(context, sample, means, z)

    def _numeric(self, context: FitContext) -> Tensor:
        """Return a mask of the input columns that the kernel reads."""
        if context.own_columns is not None:
            numeric = context.own_columns.clone()
        else:
            numeric = ~code_columns(context.network, context.training.rows)
        if context.trained.encoding.raw and not isinstance(self.kernel, str):
            numeric[COUNTS] = False  # A user's length scales are for the columns alone.
        if self.kernel != "rio" and not bool(numeric.any()):
            raise ValueError(
                "Every column of X is a code that an embedding looks up, so the kernel has nothing "
                "to read. Use kernel='rio', which also reads the outputs."
            )
        return numeric

    def _kernel(self, n_inputs: int, width: int) -> Kernel:
        if not isinstance(self.kernel, str):
            return SklearnKernel(clone(self.kernel))
        if self.kernel != "rio":
            return Sum((Part(self.kernel, 0, width),))  # type: ignore[arg-type]
        parts = Part("rbf", 0, n_inputs), Part("rbf", n_inputs, width)
        return Sum(tuple(part for part in parts if part.last > part.first))


def _leaks_targets(context: FitContext, fitted: FittedGP, sample: Sample) -> bool:
    """Tell whether the targets leaked to the process through the net's leave-one-out outputs.

    Those are biased away from their own targets, strongly so if the net is undertrained. A process
    that exploits this does better with them than with the net's real outputs for the same rows.
    """
    examples = sample.examples
    means, z = locate(fitted.points, context.network, examples.rows)

    def misfit(mean: Tensor) -> float:
        if context.classifier:
            losses = -log_softmax(mean).gather(1, examples.targets[:, None])
        else:
            losses = ((examples.targets - mean) / fitted.processes.unit).square()
        return float(examples.average(losses).sum())

    return misfit(means + fitted.processes.moments(z)[0]) > misfit(fitted.left_out.latent.mean)
