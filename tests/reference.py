"""A naive, dense, float64 Laplace approximation, written straight from the formulas.

It shares no code with the package. Jacobians come from one backward pass for each row and output.
"""

import copy

import numpy as np
import torch
from scipy.linalg import block_diag
from scipy.special import expit, gammaln, log_softmax, softmax


def jacobians(module, X, names):
    """Return the outputs (n, k) and the Jacobians (n, k, P) in the named weights."""
    module = copy.deepcopy(module).double().eval().requires_grad_(True)
    weights = [module.get_parameter(name) for name in names]
    outputs, rows = [], []
    for x in torch.tensor(X):
        out = module(x[None].double() if x.is_floating_point() else x[None])
        out = (out[0] if isinstance(out, tuple) else out).reshape(-1)
        grads = [
            torch.autograd.grad(value, weights, retain_graph=True, materialize_grads=True)
            for value in out
        ]
        rows.append([torch.cat([g.flatten() for g in grad]).detach().numpy() for grad in grads])
        outputs.append(out.detach().numpy())
    return np.array(outputs), np.array(rows)


def output_terms(f, y, curvature, noise, poisson=None):
    """Return one row's log-likelihood and its curvature Λ in the outputs f."""
    if poisson == "log rate":
        value = np.sum(y * f - np.exp(f) - gammaln(y + 1))
        gradient, hessian = y - np.exp(f), np.diag(np.exp(f))
    elif poisson == "rate":
        value = np.sum(y * np.log(f) - f - gammaln(y + 1))
        gradient, hessian = y / f - 1, np.diag(1 / f)
    elif noise is not None:
        value = np.sum(-0.5 * ((y - f) / noise) ** 2 - np.log(noise * np.sqrt(2 * np.pi)))
        gradient, hessian = (y - f) / noise**2, np.diag(np.ones(len(f)) / noise**2)
    elif len(f) == 1:
        p = expit(f)
        value, gradient, hessian = np.log(p if y else 1 - p)[0], y - p, np.diag(p * (1 - p))
    else:
        p = softmax(f)
        value, gradient = log_softmax(f)[y], np.eye(len(f))[y] - p
        hessian = np.diag(p) - np.outer(p, p)
    return value, hessian if curvature == "ggn" else np.outer(gradient, gradient)


class DenseLaplace:
    """``names`` are the weights. For "kron" they are Linear layers' weight and bias, in turn."""

    def __init__(
        self,
        module,
        X,
        y,
        names,
        prior,
        structure="full",
        curvature="ggn",
        noise=None,
        weights=None,
        poisson=None,
    ):
        self.module, self.names = module, names
        weights = np.ones(len(X)) if weights is None else weights
        noises = [None] * len(X)
        f, J = jacobians(module, X, names)
        if noise is not None:
            noises = np.broadcast_to(noise, f.shape)
        terms = [output_terms(f[i], y[i], curvature, noises[i], poisson) for i in range(len(X))]
        hessians = np.array([term[1] for term in terms])
        H = np.einsum("n,nkp,nkl,nlq->pq", weights, J, hessians, J, optimize=True)
        if structure == "diag":
            H = np.diag(np.diag(H))
        elif structure == "kron":
            H = self._kronecker(X, hessians, weights)
        self.hessian = H
        precision = H + prior * np.eye(len(H))
        self.covariance = np.linalg.inv(precision)
        theta = np.concatenate([module.get_parameter(n).detach().double().ravel() for n in names])
        self.evidence = (
            weights @ [term[0] for term in terms]
            - prior * theta @ theta / 2
            + len(theta) / 2 * np.log(prior)
            - np.linalg.slogdet(precision)[1] / 2
        )

    def _kronecker(self, X, hessians, weights):
        blocks = []
        for weight, bias in zip(self.names[::2], self.names[1::2], strict=True):
            # The gradient in the bias is the gradient in the layer's output.
            g = jacobians(self.module, X, [bias])[1]
            module, seen = copy.deepcopy(self.module).double().eval(), []
            layer = module.get_submodule(weight.removesuffix(".weight"))
            layer.register_forward_pre_hook(lambda _, args, seen=seen: seen.append(args[0]))
            module(torch.tensor(X).double())
            a = np.c_[seen[0].detach().numpy(), np.ones(len(X))]
            A = np.einsum("n,ni,nj->ij", weights, a, a)
            G = np.einsum("n,nko,nkl,nlp->op", weights, g, hessians, g) / weights.sum()
            index = np.arange(len(A) * len(G)).reshape(len(G), len(A))
            order = np.r_[index[:, :-1].ravel(), index[:, -1]]
            blocks.append(np.kron(G, A)[np.ix_(order, order)])
        return block_diag(*blocks)

    def latent(self, X):
        """Return the means (n, k) and covariances (n, k, k)."""
        f, J = jacobians(self.module, X, self.names)
        return f, J @ self.covariance @ J.transpose(0, 2, 1)


def diagonals(covariances):
    return np.einsum("nkk->nk", covariances)


def probit(mean, covariance, centered=False):
    k = mean.shape[1]
    if centered and k > 1:
        projection = np.eye(k) - 1 / k
        mean, covariance = mean @ projection, projection @ covariance @ projection
    logits = mean / np.sqrt(1 + np.pi * diagonals(covariance) / 8)
    return softmax(logits, axis=1) if k > 1 else np.c_[expit(-logits), expit(logits)]


def sampled_probabilities(mean, covariance, n_samples=100_000):
    """Return (n, samples, classes) probabilities under plain random draws of the logits."""
    rng = np.random.default_rng(0)
    logits = np.array(
        [rng.multivariate_normal(m, v, n_samples) for m, v in zip(mean, covariance, strict=True)]
    )
    if mean.shape[1] == 1:
        logits = np.concatenate([np.zeros_like(logits), logits], axis=2)
    return softmax(logits, axis=2)


def spline_variance(train, new):
    """Return mean |z|³/3, with z standardised by the training rows."""
    return np.mean(np.abs((new - train.mean(0)) / train.std(0)) ** 3, axis=1) / 3


def spline_kernel(train, new):
    """Return the kernel between the new rows, standardised by the training rows."""
    z = (new - train.mean(0)) / train.std(0)
    a, b = np.abs(z)[:, None], np.abs(z)[None]
    m = np.minimum(a, b)
    values = m**3 / 3 - m**2 * (a + b) / 2 + m * a * b
    return np.mean(values * (np.sign(z)[:, None] == np.sign(z)[None]), axis=2)
