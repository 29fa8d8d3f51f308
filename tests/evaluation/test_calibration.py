"""Temperature scaling."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from pipeline.evaluation.calibration import fit_logit_scale


@given(st.floats(0.8, 6), st.integers(2, 6))
def test_logit_scale_inverts_known_overconfidence(overconfidence, class_count):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 1.5, (20_000, class_count))
    labels = rng.multinomial(1, softmax(logits, 1)).argmax(1)
    probabilities = softmax(overconfidence * logits, 1).astype(np.float32)
    assert fit_logit_scale(probabilities, labels) == pytest.approx(1 / overconfidence, rel=0.05)


def test_logit_scale_is_capped_when_all_rows_are_correct():
    assert fit_logit_scale(np.array([[0.8, 0.2], [0.3, 0.7]]), np.arange(2)) == 1.5
