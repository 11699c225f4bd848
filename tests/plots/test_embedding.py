import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.manifold import Isomap, SpectralEmbedding
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

from sklaplace import LaplaceClassifier, LaplaceRegressor, RGPRClassifier
from sklaplace.plots import EmbeddingDisplay
from tests.support import frozen_net, make_data, quick_builtin

close = np.testing.assert_allclose


def assert_principal(points, features, others=None):
    """Require the first two principal components of the features, whatever their signs."""
    centre = features.mean(0)
    axes = np.linalg.svd(features - centre, full_matrices=False)[2][:2]
    expected = ((features if others is None else others) - centre) @ axes.T
    close(points * np.sign((points * expected).sum(0)), expected, atol=1e-7)


@pytest.fixture(scope="module")
def fitted():
    X, y = make_data()
    scaler = StandardScaler().fit(X)
    net = frozen_net("multiclass", scaler.transform(X), y)
    return make_pipeline(scaler, RGPRClassifier(net)).fit(X, y), X, y


def hidden(model, X, depth=2):
    values = model[0].transform(X)
    for layer in (model[-1].net_.module_.first, model[-1].net_.module_.second)[:depth]:
        weight, bias = (p.detach().cpu().numpy() for p in (layer.weight, layer.bias))
        values = np.tanh(values @ weight.T + bias)
    return values


def test_the_points_are_the_last_layer_s_input_by_class(ax, fitted):
    model, X, y = fitted
    names = np.array(["c", "a", "b"])[y]
    with torch.inference_mode():
        display = EmbeddingDisplay.from_estimator(model, X, names, outliers=X[:9] + 1, ax=ax)
    assert_principal(display.points, hidden(model, X))
    *classes, outliers = ax.collections
    assert_principal(outliers.get_offsets(), hidden(model, X), hidden(model, X[:9] + 1))
    assert [drawn.get_label() for drawn in classes] == ["a", "b", "c"]
    for drawn in classes:
        close(drawn.get_offsets(), display.points[names == drawn.get_label()])


def test_a_bare_net_a_named_layer_and_colours_by_score(ax, fitted):
    model, X, _ = fitted
    bare = EmbeddingDisplay.from_estimator(model[-1].net_, model[0].transform(X), ax=ax)
    assert_principal(bare.points, hidden(model, X))
    named = EmbeddingDisplay.from_estimator(model, X, layer="act1", color_by="score", ax=ax)
    assert_principal(named.points, hidden(model, X, depth=1))
    close(ax.collections[-1].get_array(), model.score_samples(X))


def test_the_built_in_network_takes_a_raw_frame(ax):
    X, y = make_data("one_target")
    frame = pd.DataFrame({"kind": ["u", "v"] * 30, "a": X[:, 0]})
    model = LaplaceRegressor(quick_builtin(False), prior_precision=1.0).fit(frame, y)
    net = model.net_
    inputs = torch.tensor(net.encoder_.transform(frame), device=net.module_.last.weight.device)
    features = net.module_.features(inputs).detach().cpu().numpy()
    for estimator in (model, net):
        assert_principal(
            EmbeddingDisplay.from_estimator(estimator, frame, y, ax=ax).points, features
        )
        close(ax.collections[-1].get_array(), y)


def test_a_projection_sees_the_outliers_only_if_it_must(ax):
    inliers, outliers = np.random.default_rng(0).normal(size=(2, 20, 3))
    both, spectral = np.r_[inliers, outliers], SpectralEmbedding(affinity="rbf", random_state=0)
    for projection, expected in [
        (Isomap(), Isomap().fit(inliers).transform(both)),
        (spectral, spectral.fit_transform(both)),
    ]:
        display = EmbeddingDisplay.from_predictions(
            inliers, outlier_features=outliers, projection=projection, ax=ax
        )
        close(np.r_[display.points, display.outlier_points], expected, atol=1e-8)


def test_outliers_beyond_the_frame_are_counted(ax):
    outliers = [[2, 2], [1e6, 0], [0, -1e6]]
    EmbeddingDisplay.from_predictions([[0, 0], [1, 1]], outlier_features=outliers, ax=ax)
    close(ax.collections[-1].get_offsets(), [[2, 2]])
    assert "2 beyond" in ax.collections[-1].get_label()


class Bare(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(4, 3, dtype=torch.float64))

    def forward(self, x):
        return x @ self.weight


def test_a_model_without_a_last_layer_is_refused(ax, fitted):
    model, X, y = fitted
    with pytest.raises(TypeError, match=r"LogisticRegression has no .*from_predictions"):
        EmbeddingDisplay.from_estimator(LogisticRegression().fit(X, y), X, ax=ax)
    bare = LaplaceClassifier(frozen_net("multiclass", X, y, Bare), subset_of_weights="all")
    with pytest.raises(ValueError, match="no last layer"):
        EmbeddingDisplay.from_estimator(bare.fit(X, y), X, ax=ax)
    with pytest.raises(ValueError, match=r"no layer 'third'.*'second'"):
        EmbeddingDisplay.from_estimator(model, X, layer="third", ax=ax)
    with pytest.raises(ValueError, match="59 labels for 60 rows"):
        EmbeddingDisplay.from_estimator(model, X, y[1:], ax=ax)
