"""Outliers made from images."""

import math
from typing import Any

import numpy as np
from scipy.ndimage import gaussian_filter

from sklaplace._checks import check_positive, make_rng
from sklaplace._data.frames import Table

from ._named import Input, NamedTable, as_table
from ._outliers import draw_rows


def smoothed_noise(
    X: Any,
    *,
    image_shape: tuple[int, ...] | None = None,
    channels_last: bool = False,
    sigma: float | tuple[float, float] = (1.0, 2.5),
    n_samples: int | None = None,
    random_state: Any = 0,
) -> Any:
    """Blobs with the colours of the images in ``X`` and none of their structure.

    Each image's pixels are shuffled, blurred with a Gaussian filter, and stretched to the range
    of ``X``. Channels are shuffled together and never blurred into each other. Blank images,
    which shuffling would not change, are replaced by blurred uniform noise.

    Parameters
    ----------
    X : array-like, data frame or dict of these
        Images of shape (n, height, width) or (n, channels, height, width), or flattened to
        (n, pixels). In a dict, the images are the floating-point or ``uint8`` inputs of such a
        shape, masks aside. The other inputs are copied from its rows.
    image_shape : tuple of int, default=None
        One image's shape, needed when ``X`` is flattened.
    channels_last : bool, default=False
        Whether an image is (height, width, channels).
    sigma : float or (low, high), default=(1, 2.5)
        The filter's width in pixels, or the range from which each image's is drawn.
    n_samples, random_state
        As for :func:`far_away`.

    Returns
    -------
    outliers : ndarray, data frame or dict
        Floating-point images, laid out as in ``X``. A dict's ``uint8`` images keep that type.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> noise = smoothed_noise(load_digits().data, image_shape=(8, 8), n_samples=5)
    >>> noise.shape, float(noise.min()), float(noise.max())
    ((5, 64), 0.0, 16.0)
    """
    widths = np.ravel(np.asarray(sigma, dtype=object))
    for width in widths:
        check_positive("sigma", width)
    if len(widths) not in (1, 2) or widths[0] > widths[-1]:
        raise ValueError(f"sigma must be a number or (low, high); got {sigma!r}.")
    table, rng = as_table(X), make_rng(random_state)
    rows = draw_rows(table.n_rows, n_samples, rng)
    positions, noise = [], []
    for images, given_shape, span in _find_images(table, X, image_shape):
        shape = _check_shape(given_shape, image_shape, images.n_columns, channels_last)
        noise.append(_noise(images, rows, shape, channels_last, widths, rng))
        positions += span
    return table.rewrite(rows, positions, np.hstack(noise))


def _find_images(
    table: Table | NamedTable, X: Any, image_shape: Any
) -> list[tuple[Table, tuple[int, ...], list[int]]]:
    """Return each set of images, the shape that a row of it came in, and its columns in all."""
    if isinstance(table, Table):
        return [(table, np.shape(X)[1:], list(range(table.n_columns)))]

    def holds_images(part: Input) -> bool:
        pixels = (part.kinds == "f").all() or getattr(part.table.data, "dtype", None) == np.uint8
        if image_shape is None:
            return pixels and not part.is_mask and len(part.shape) in (2, 3)
        return pixels and not part.is_mask and len(part.span) == np.prod(image_shape)

    if not (parts := list(filter(holds_images, table.inputs.values()))):
        shapes = {name: part.shape for name, part in table.inputs.items()}
        raise ValueError(
            f"No input of X holds floating-point or uint8 images; its rows have the shapes "
            f"{shapes}. If they are flattened, pass an image_shape of that size."
        )
    return [(part.table, part.shape, list(part.span)) for part in parts]


def _noise(
    table: Table,
    rows: np.ndarray,
    shape: tuple[int, ...],
    channels_last: bool,
    widths: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return flattened noise from some rows of a table of images."""
    positions, pixels = table.numbers(None)
    if len(positions) < table.n_columns or not np.isfinite(pixels).all():
        raise ValueError("Every pixel of X must be a finite number. Drop or fill the others.")
    low, high = pixels.min(), pixels.max()
    if low == high:
        raise ValueError(f"Every pixel of X is {low:g}, so there is no range for the noise.")
    result = pixels[rows].reshape(len(rows), *shape)
    for image in result if channels_last else np.moveaxis(result, 1, -1):
        image[...] = _blobs(image, rng.uniform(widths[0], widths[-1]), rng)
    return np.clip(low + (high - low) * result, low, high).reshape(len(rows), -1)


def _blobs(image: np.ndarray, width: float, rng: np.random.Generator) -> np.ndarray:
    """Shuffle, blur and stretch to [0, 1] an image of shape (height, width, channels)."""
    colours = rng.permutation(image.reshape(-1, image.shape[-1]))
    if (colours == colours[0]).all():
        colours = rng.random(colours.shape)
    blurred = gaussian_filter(colours.reshape(image.shape), (width, width, 0))
    return (blurred - blurred.min()) / (np.ptp(blurred) or 1.0)


def _check_shape(
    given: tuple[int, ...], image_shape: Any, n_pixels: int, channels_last: bool
) -> tuple[int, ...]:
    """Return one image's shape, with an axis for channels even if it has only one."""
    shape = given if image_shape is None else tuple(np.ravel(image_shape).tolist())
    whole = all(isinstance(size, int) and size > 0 for size in shape)
    if not whole or len(shape) not in (2, 3) or math.prod(shape) != n_pixels:
        raise ValueError(
            f"A row of X has {n_pixels} values, which cannot be read as an image of shape {shape}. "
            "Pass image_shape=(height, width) or (channels, height, width)."
        )
    if len(shape) == 2:
        return (*shape, 1) if channels_last else (1, *shape)
    channels, other_end = (shape[-1], shape[0]) if channels_last else (shape[0], shape[-1])
    if other_end <= 4 < channels:
        raise ValueError(
            f"Images of shape {shape} would have {channels} channels. "
            f"Pass channels_last={not channels_last}."
        )
    return shape
