import numpy as np
import torch
from numpy.testing import assert_allclose

from sklaplace._methods.rgpr.kernel import (
    RandomSplines,
    knots_up_to,
    spline_kernel,
    spline_variance,
)

POINTS = torch.tensor(np.random.default_rng(0).uniform(-3, 3, size=(12, 2)))


def relu_kernel(n_features):
    """The covariance of ReLU features with even knots, opening outwards on both sides of zero."""
    width = 3 / n_features
    knots, x = (np.arange(n_features) + 0.5) * width, POINTS.numpy()[..., None]
    features = np.concatenate([np.maximum(x - knots, 0), np.maximum(-x - knots, 0)], axis=2)
    return np.einsum("ndk,mdk->nm", features, features) * width / POINTS.shape[1]


def test_the_kernel_is_the_limit_of_many_relu_features():
    kernel = spline_kernel(POINTS, POINTS).numpy()
    errors = [np.abs(relu_kernel(n) - kernel).max() for n in (10, 100, 10_000)]
    assert errors[0] > errors[1] > errors[2]
    assert errors[2] < 1e-6


def test_the_variance_is_that_limits_diagonal():
    assert_allclose(spline_variance(POINTS), np.diag(relu_kernel(10_000)), atol=1e-6)


def test_random_splines_have_the_kernel_to_a_thousandth():
    z = torch.tensor(
        np.random.default_rng(0).normal(size=(60, 2)) * np.logspace(-1, 2, 60)[:, None]
    )
    z[0, 0], z[1] = 0, z[2]
    knots = knots_up_to(float(z.abs().max()), z.device)
    size = 2 * 4 * (len(knots) - 1)

    def unit_vectors(*shape):  # In place of random draws, so that the covariance is exact.
        return torch.eye(size, dtype=torch.float64).reshape(size, *shape)

    root, kernel = RandomSplines(knots, 2, unit_vectors)(z).T, spline_kernel(z, z)
    sizes = kernel.diagonal().sqrt()
    assert ((root.T @ root - kernel).abs() < 1e-3 * torch.outer(sizes, sizes) + 2e-7).all()
