"""The papers' experiments on a user's own data."""

import numpy as np
import pytest
from sklearn.datasets import load_digits


def rows_of(output):
    """Return the cells of each table row, by its name; of the first, where names repeat."""
    lines = [line.split("|")[1:-1] for line in output.splitlines() if line.startswith("|")]
    return {name.strip(): [cell.strip() for cell in cells] for name, *cells in reversed(lines)}


def test_the_outlier_script_takes_its_flags(paper_module, tmp_path, capsys):
    X = np.random.default_rng(0).normal(size=(60, 3))
    np.savetxt(tmp_path / "own.csv", np.c_[X.sum(axis=1), X], delimiter=";")
    flags = "--quick --trials 1 --standardize-target --target 1 --drop 4 --separator semicolon "
    flags += "--decimal point --no-header --methods LLL --cache"
    paper_module("uci_outliers").main([str(tmp_path / "own.csv"), *flags.split(), str(tmp_path)])
    output = capsys.readouterr().out
    assert "60 rows. Predicting '1' from\n  2, 3: numbers" in output
    assert float(rows_of(output)["LLL-RGPR"][3].replace(",", "")) > 1000


def test_detection_on_a_users_colour_images(paper_module, tmp_path, capsys):
    digits = load_digits()
    own, other = str(tmp_path / "own.npz"), str(tmp_path / "other.npz")
    colour = (15 * digits.images[..., None]).astype(np.uint8).repeat(3, axis=3)
    np.savez(own, X=colour, y=np.array(list("abcdefghij"))[digits.target])
    np.savez(other, X=np.ones((20, 12, 12)))
    paper_module("image_detection").main(
        f"--quick --epochs 25 --device cpu --methods LLL LLL-RGPR-OOD --images {own} "
        f"--outliers {other} --shifted {own}".split()
    )
    output = capsys.readouterr().out
    assert "paper" not in output.replace(str(tmp_path), "")
    assert float(rows_of(output)["LLL"][0]) > 75
    assert float(rows_of(output[output.index(f"Outliers: {other}") :])["LLL-RGPR-OOD"][2]) > 95


IMAGES, LABELS = np.zeros((20, 8, 8)), np.arange(20) % 2


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": IMAGES}, r"must hold arrays named \['X', 'y'\]"),
        ({"X": IMAGES.reshape(20, 64), "y": LABELS}, "Reshape flattened images"),
        ({"X": IMAGES - 1, "y": LABELS}, "floats from 0 to 1"),
        ({"X": IMAGES + np.nan, "y": LABELS}, "from nan to nan"),
        ({"X": IMAGES, "y": np.eye(2)[LABELS]}, "one label for each"),
        ({"X": IMAGES, "y": np.arange(20)}, "five images each"),
    ],
)
def test_bad_arrays_end_in_one_message(paper_module, tmp_path, arrays, message):
    np.savez(tmp_path / "own.npz", **arrays)
    with pytest.raises(SystemExit, match=message):
        paper_module("icla").main(["--images", str(tmp_path / "own.npz")])


def test_an_unknown_device_is_named(paper_module, capsys):
    with pytest.raises(SystemExit):
        paper_module("far_away_confidence").main(["--device", "gpu"])
    assert "PyTorch cannot use 'gpu'" in capsys.readouterr().err
