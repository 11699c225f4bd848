"""The training loop of the built-in networks."""

import numpy as np
import torch
from torch.nn import functional as F
from tqdm.auto import tqdm

from sklaplace.nets._arithmetic import steady_arithmetic
from sklaplace.nets._module import AveragedMembers
from sklaplace.nets._recipe import Recipe


@steady_arithmetic()
def train(
    inputs: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    *,
    n_classes: int | None,
    numeric: np.ndarray,
    recipe: Recipe,
    device: torch.device,
    verbose: bool,
) -> tuple[AveragedMembers, tuple[np.ndarray, np.ndarray] | None, list[tuple[int, float]]]:
    """Return the trained module, its out-of-fold outputs and the course of its loss."""
    real: dict = {"dtype": torch.float32, "device": device}
    x, w = torch.tensor(inputs, **real), torch.tensor(weights, **real)
    y = torch.tensor(targets, dtype=torch.int64 if n_classes else torch.float32, device=device)
    sizes = [x.shape[1], recipe.width, recipe.width, n_classes or y.shape[1]]
    shapes = [(recipe.n_members, sizes[i], sizes[i + 1]) for i in range(3)]
    matrices = [torch.randn(shape, **real) / shape[1] ** 0.5 for shape in shapes]
    matrices[0] *= x.any(dim=0)[:, None]
    biases = [torch.zeros(shape[0], 1, shape[2], **real) for shape in shapes]
    optimizer = torch.optim.AdamW([p.requires_grad_() for p in matrices + biases], fused=True)
    optimizer.param_groups[0]["weight_decay"] = 0.3
    for step in tqdm(range(recipe.n_steps), disable=not verbose):
        optimizer.param_groups[0]["lr"] = 0.02 * (1 - step / recipe.n_steps)
        rows = torch.randint(len(x), (recipe.n_members, recipe.batch_size), device=device)
        out = torch.baddbmm(biases[0], x[rows], matrices[0])
        for matrix, bias in zip(matrices[1:], biases[1:], strict=True):
            out = torch.baddbmm(bias, F.silu(out), matrix)
        if n_classes:
            losses = F.cross_entropy(out.mT, y[rows], reduction="none")
        else:
            losses = (out - y[rows]).square().sum(dim=2)
        optimizer.zero_grad()
        (losses * w[rows]).mean().backward()
        optimizer.step()
    return AveragedMembers(matrices, biases).eval(), None, []
