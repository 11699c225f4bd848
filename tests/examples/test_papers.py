"""The papers' experiments on a user's own data."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_digits


def rows_of(output):
    """Return the cells of each table row, by its name; of the first, where names repeat."""
    lines = [line.split("|")[1:-1] for line in output.splitlines() if line.startswith("|")]
    return {name.strip(): [cell.strip() for cell in cells] for name, *cells in reversed(lines)}


def test_error_bars_on_a_spreadsheets_file(paper_module, tmp_path, capsys):
    pytest.importorskip("gpytorch")
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 3))
    table = np.c_[5 * X.sum(axis=1) + rng.normal(size=60), X]
    lines = [";".join(f"{value:.4f}" for value in row).replace(".", ",") for row in table]
    path = tmp_path / "own.csv"
    path.write_text("\r\n".join(["y;a;b;c", ";;;", *lines, "1;;0;0"]), encoding="utf-8-sig")
    paper_module("uci_outliers").main([str(path), "--target", "y", "--quick"])

    output = capsys.readouterr().out
    assert "61 rows. Predicting 'y' from a, b, c." in output
    assert "1 empty cell(s)" in output
    far = {name: cells[3].replace(",", "") for name, cells in rows_of(output).items()}
    points = 2000 * np.random.default_rng(0).standard_normal((1000, 3))
    input_term = np.sqrt(0.001 * np.mean(np.abs(points) ** 3, axis=1) / 3).mean()
    assert_allclose(float(far["SVGP-RGPR"]), input_term, rtol=0.002)
    for name in ("LLL", "KFL", "SWAG"):
        assert float(far[f"{name}-RGPR"]) > max(float(far[name]), input_term)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "neither a file nor one of boston"),
        ("a;b\n1;1,234\n", "own.csv: '1,234'.*--decimal"),
        ("a,b\n1,2\n", "at least 20 rows"),
        ("a,b\n" + "1,2\n" * 30, "hardly ever varies"),
        ("a,b\n" + "1,2\n1,3\n" * 15, "predict nothing"),
    ],
)
def test_a_bad_file_ends_in_one_message(paper_module, tmp_path, content, message):
    if content:
        (tmp_path / "own.csv").write_text(content)
    with pytest.raises(SystemExit, match=message):
        paper_module("uci_outliers").main([str(tmp_path / "own.csv")])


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
