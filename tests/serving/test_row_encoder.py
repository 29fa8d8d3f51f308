"""The single-row encoder agrees with batch encoding."""

import numpy as np
import pandas as pd
from hypothesis import given
from hypothesis import strategies as st

from pipeline.serving.columns import Column
from pipeline.serving.row_encoder import RowEncoder
from pipeline.serving.table import TableFeatures


@given(st.booleans(), st.lists(st.sampled_from([0, 0.3, -2, 1e9, -1e9, None, "1,000.5", True]), min_size=4, max_size=4))
def test_single_row_encoding_equals_batch_encoding(uses_embeddings, cells):
    generator, row_indices = np.random.default_rng(0), np.arange(200)
    frame = pd.DataFrame({"normal": generator.normal(size=200), "flag": row_indices % 2, "code": row_indices % 3})
    frame["with_outlier"] = [np.nan, 1e12, *generator.normal(size=198)]
    columns = [Column(name=name, kind="category" if name == "code" else "number") for name in frame]
    features = TableFeatures(columns=columns, header=list(frame), decimal="point")
    features = features.fit(parsed := features.parse_rows(frame, "point"), row_indices, "auto")
    features = features.fit_embedding(parsed, row_indices, "auto") if uses_embeddings else features
    row = pd.DataFrame([cells], columns=frame.columns[::-1], dtype=object)
    expected = features.encode_rows(features.parse_rows(row, "point"))
    np.testing.assert_array_equal(RowEncoder(features).encode_row(row), expected)
