"""Type inference and parsing of a table's cells: units, currencies, times, dates, outliers and class labels."""

import datetime
import time

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.errors import InputError
from pipeline.serving import dates
from tests.data.customer_table import CLEAN, CUSTOMERS, NARROW_CUSTOMERS, ROW_COUNT, SPLITS, prepare_table
from tests.support import load_split_array

CURRENT_YEAR = time.gmtime().tm_year


def fit_column(directory, cells, name="extra", **overrides):
    """Return the fitted `Column` of `cells`, added to a table as `name`, and assert that it is not excluded."""
    info = prepare_table(directory, NARROW_CUSTOMERS.assign(**{name: cells}), **overrides).info
    assert name not in info.excluded_columns
    return info.features.columns[-1]


def parse_cell(column, cell):
    return column.parse_cells(pd.Series([cell]), "point")[0]


def to_epoch_days(timestamp):
    return (pd.Timestamp(timestamp) - pd.Timestamp(0)) / pd.Timedelta(days=1)


@pytest.mark.parametrize(
    ("template", "kind", "cell", "expected"),
    [
        ("{h}:{m:02}", "clock", "3:15 pm", 15.25),
        ("{h}:{m:02}:07", "clock", "12:30 AM", 0.5),
        ("{h}h {m}m", "duration", "2 hours 45 min", 2.75),
        ("{m}:{h:02}:00", "duration", "1 day, 2:00:00", 26),
        ("{h}.{m} kW", "number", "12.5kW", 12.5),
        ("{m} m", "number", "7 m", 7),
        ("USD {m}", "number", "USD 1,200.50", 1200.5),
    ],
)
def test_times_durations_and_units_are_numeric_features(tmp_path, template, kind, cell, expected):
    cells = [template.format(h=h, m=m) for h, m in np.random.default_rng(1).integers(0, [24, 60], (ROW_COUNT, 2))]
    for types in ({}, {"extra": "number"}):
        column = fit_column(tmp_path, cells, types=types)
        assert (column.kind, parse_cell(column, cell)) == (kind, expected)


def test_cell_with_a_different_unit_is_rejected(tmp_path):
    column = fit_column(tmp_path, [f"{index} kW" for index in range(ROW_COUNT)])
    with pytest.raises(InputError, match="'5 MW' is not a number"):
        parse_cell(column, "5 MW")


def test_free_text_is_rejected_also_when_typed_as_number(tmp_path):
    frame = CUSTOMERS[["churned"]].assign(note=[f"see {index} of them" for index in range(ROW_COUNT)])
    with pytest.raises(InputError, match="Free text is not supported"):
        prepare_table(tmp_path, frame)
    with pytest.raises(InputError, match="no cell is a number"):
        prepare_table(tmp_path, frame, types={"note": "number"})


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("heat_index", np.random.default_rng(1).integers(15, 260, ROW_COUNT)),
        ("index", np.random.default_rng(2).integers(0, 90, ROW_COUNT)),
        ("year", range(1900, 2020)),
    ],
)
def test_measurement_is_not_detected_as_an_id(tmp_path, name, cells):
    assert fit_column(tmp_path, cells, name).kind == "number"


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("when", np.arange(45292, 45292 + ROW_COUNT)),
        ("Order Date", np.random.default_rng(1).permutation(45292 + 3 * np.arange(ROW_COUNT))),
        ("when", pd.date_range("2024-01-01", periods=ROW_COUNT).strftime("%Y%m%d")),
        ("when", [45292, *pd.date_range("2024-01-02", periods=ROW_COUNT - 1).strftime("%Y-%m-%d")]),
    ],
)
def test_serial_and_compact_dates_are_detected(tmp_path, name, cells):
    column = fit_column(tmp_path, cells, name)
    assert column.kind == "date"
    for cell in (45292, "45292.0", 20240101, "2024-01-01", 1704067200000, pd.Timestamp("2024-01-01")):
        assert parse_cell(column, cell) == to_epoch_days("2024-01-01")


def test_salaries_in_the_serial_date_range_are_numbers(tmp_path):
    assert fit_column(tmp_path, np.random.default_rng(1).integers(30_000, 50_000, ROW_COUNT)).kind == "number"


@pytest.mark.parametrize(
    ("first_year", "last_year"), [(1940, 1999), (CURRENT_YEAR - 90, CURRENT_YEAR), (CURRENT_YEAR - 5, CURRENT_YEAR + 6)]
)
def test_two_digit_years_are_in_the_past_unless_the_range_extends_into_the_future(tmp_path, first_year, last_year):
    years = np.resize(range(first_year, last_year + 1), ROW_COUNT)
    column = fit_column(tmp_path, [f"15/06/{year % 100:02}" for year in years])
    for year in (first_year, last_year, last_year + 3):
        for cell in (f"15/06/{year % 100:02}", f"15-Jun-{year % 100:02}"):
            assert parse_cell(column, cell) == to_epoch_days(f"{year}-06-15")


@given(st.lists(st.datetimes(datetime.datetime(1931, 1, 1), datetime.datetime(2030, 1, 1)), min_size=1), st.data())
def test_dates_round_trip_in_a_column_of_mixed_formats(timestamps, data):
    formats = st.sampled_from(
        ["%d/%m/%y %H:%M", "%d.%m.%Y %I:%M %p", "%Y-%m-%dT%H:%M", "%b %d, %y %H:%M", "%d %B %Y %H:%M"]
    )
    cells = pd.Series([timestamp.strftime(data.draw(formats)) for timestamp in timestamps])
    expected = [to_epoch_days(timestamp.replace(second=0, microsecond=0)) for timestamp in timestamps]
    np.testing.assert_allclose(dates.parse_dates(cells, True, 2030, None), expected, atol=1e-7)


@pytest.mark.parametrize("cell", ["now", "today", "Jun 5", "31/02/2024"])
def test_relative_incomplete_and_invalid_dates_are_rejected(cell):
    with pytest.raises(InputError, match="is not a date"):
        dates.parse_dates(pd.Series([cell]), True, 2030, None)


def test_time_zones_are_handled_as_in_training(tmp_path):
    naive_cells = CUSTOMERS["joined"].dt.strftime("%Y-%m-%d 08:00")
    naive_column = fit_column(tmp_path, naive_cells)
    assert parse_cell(naive_column, "2024-06-05T12:00:00+10:00") == to_epoch_days("2024-06-05 12:00")
    aware_column = fit_column(tmp_path, naive_cells + "+10:00")
    expected = pytest.approx(to_epoch_days("2024-06-05 02:00"))
    assert parse_cell(aware_column, "2024-06-05 12:00") == parse_cell(aware_column, "2024-06-05T02:00Z") == expected


@pytest.mark.parametrize(
    ("cells", "cell", "expected"),
    [
        ([f"{index * 37 % 900}" if index % 9 else f"{index / 10}k" for index in range(ROW_COUNT)], "1.8k", 1800),
        ([f"€{index}{'KM'[index % 2]}" for index in range(ROW_COUNT)], "€71.5M", 71_500_000),
        ([f"{index % 9} year{'s' if index % 9 != 1 else ''}" for index in range(ROW_COUNT)], "1 year", 1),
        ([f"{index % 24:02}.00.00" for index in range(ROW_COUNT)], "18.30.00", 18.5),
        (CUSTOMERS["joined"].dt.strftime("%y-%m-%d"), "23-05-01", to_epoch_days("2023-05-01")),
        (CUSTOMERS["joined"].dt.strftime("%d%b%Y"), "01May2023", to_epoch_days("2023-05-01")),
        (CUSTOMERS["joined"].dt.strftime("%Y年%m月%d日"), "2023年5月1日", to_epoch_days("2023-05-01")),
    ],
)
def test_magnitude_suffixes_plural_units_and_uncommon_time_formats_are_parsed(tmp_path, cells, cell, expected):
    assert parse_cell(fit_column(tmp_path, cells), cell) == expected


def test_mixed_currencies_are_rejected(tmp_path):
    prices = [f"${index}.50" for index in range(ROW_COUNT)]
    column = fit_column(tmp_path, prices)
    with pytest.raises(InputError, match=r"'¥100' is not in \$"):
        parse_cell(column, "¥100")
    with pytest.raises(InputError, match=r"'€3' is not in \$"):
        fit_column(tmp_path, ["€3", *prices[1:]])


@pytest.mark.parametrize(
    ("name", "outlier", "outlier_count"), [("joined", "9999-12-31", 50), ("income", 1e30, 1), ("visits", -1e9, 1)]
)
@pytest.mark.parametrize("start_index", [0, 7, 20])
def test_extreme_outliers_are_bounded_and_preserve_the_spread_of_other_values(
    tmp_path, name, outlier, outlier_count, start_index
):
    frame = NARROW_CUSTOMERS.assign(**{name: CUSTOMERS[name].astype(object)})
    frame.loc[start_index : start_index + outlier_count - 1, name] = outlier
    dataset = prepare_table(tmp_path, frame)
    input_index = dataset.info.features.feature_names.index(name)
    x = np.concatenate([load_split_array(dataset, "x", split)[:, input_index] for split in SPLITS])
    assert np.abs(x).max() < 5
    assert np.diff(np.quantile(x, [0.1, 0.5]))[0] > 0.5


def test_lognormal_tail_is_not_treated_as_outliers(tmp_path):
    assert not fit_column(tmp_path, np.random.default_rng(1).lognormal(0, 2, ROW_COUNT)).has_outliers


def test_extreme_target_value_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"income is 1e\+30 in 1 row"):
        prepare_table(tmp_path, CLEAN + "1e30,1,Nord,2023-01-01,No\n", target="income")


@pytest.mark.parametrize(
    ("labels", "expected_classes"),
    [
        (["a", "A", "b", "B"], ["A", "a", "B", "b"]),
        (["1.1", "1.10", "1.2"], ["1.1", "1.10", "1.2"]),
        ([2**53, 2**53 + 1], [2**53, 2**53 + 1]),
        (["1", "2", "3", "5", "U"], ["1", "2", "3", "5", "U"]),
        ([*"1235" * 5, "U"], ["1", "2", "3", "5", "U"]),
        (["TRUE", "FALSE"], [False, True]),
        (["1.0", "0.0"], [0.0, 1.0]),
        (["2", "10", "10.0", "10"], [2, 10]),
        ([*["Low", "High"] * 10, "low", "High."], ["High", "Low"]),
    ],
)
def test_class_labels_keep_their_value_and_type(tmp_path, labels, expected_classes):
    dataset = prepare_table(tmp_path, NARROW_CUSTOMERS.assign(churned=np.resize(labels, ROW_COUNT)))
    assert repr(dataset.info.target.classes) == repr(expected_classes)


def test_label_spellings_that_the_features_separate_are_merged_only_by_merge_labels(tmp_path):
    labels = np.where(CUSTOMERS["visits"] > 4, "Aaa", "AAA")
    labels[::3] = "B"
    frame = NARROW_CUSTOMERS.assign(churned=labels)
    info = prepare_table(tmp_path, frame).info
    assert info.target.classes == ["AAA", "Aaa", "B"]
    assert "data.merge_labels=true" in info.notes[0]
    assert len(prepare_table(tmp_path, frame, merge_labels=True).info.target.classes) == 2


@pytest.mark.parametrize("labels", [[False, True], ["1", "2"], [2**60, 2**60 + 1]])
def test_parquet_labels_keep_their_type_if_one_is_missing(tmp_path, labels):
    frame = NARROW_CUSTOMERS.assign(churned=pd.array([None, *(labels * ROW_COUNT)[: ROW_COUNT - 1]]))
    assert repr(prepare_table(tmp_path, frame.to_parquet, filename="t.parquet").info.target.classes) == repr(labels)
