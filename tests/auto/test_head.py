"""The solved heads, against scikit-learn's."""

import numpy as np
import pytest
import tiny
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression

from cvfinetune.auto._head import Heads, Regularisation
from cvfinetune.auto._scores import log_softmax


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    labels = np.repeat([0, 1, 2], [120, 60, 20])
    features = rng.normal(size=(200, 8)) @ rng.normal(size=(8, 8)) + rng.normal(size=(3, 8))[labels]
    return (features + 5).astype(np.float32), labels


@pytest.mark.parametrize("balanced", [False, True])
@pytest.mark.parametrize("penalty", [3, 30])
def test_the_logistic_head(data, balanced, penalty):
    features, labels = data
    head = Heads(tiny.Net(3), features.copy(), labels, balanced).logistic(
        Regularisation(0, penalty)
    )

    means = np.stack([features[labels == n].mean(0) for n in range(3)])
    values, vectors = np.linalg.eigh(np.cov(features - means[labels], rowvar=False, bias=True))
    whitened = (features - features.mean(0)) @ vectors / values**0.5
    weights = "balanced" if balanced else None
    theirs = LogisticRegression(C=1 / penalty, class_weight=weights, tol=1e-8).fit(whitened, labels)
    expected = theirs.predict_proba(whitened)
    np.testing.assert_allclose(np.exp(log_softmax(head(features))), expected, atol=1e-2)


def test_the_discriminant_head_up_to_its_temperature(data):
    features, labels = data
    ours = Heads(tiny.Net(3), features.copy(), labels, False).discriminant(0, 0.1)(features)
    theirs = LinearDiscriminantAnalysis(solver="lsqr").fit(features.astype(float), labels)
    expected = theirs.decision_function(features)
    expected -= expected.mean(1, keepdims=True)
    np.testing.assert_allclose(ours / ours.std(), expected / expected.std(), atol=1e-3)
