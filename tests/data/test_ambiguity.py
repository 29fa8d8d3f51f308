"""Test ambiguous cells that resemble plain numbers: codes, ids, units and thousands separators."""

import numpy as np
import pandas as pd
import pytest

from pipeline.errors import InputError
from pipeline.serving import row_encoder
from tests.data.support import build_frame_with_target, encode_file, encode_frame, fit_features, parse_cells, read_table

LONG_CODES = [str(81230000000000001 + offset) for offset in range(3)]  # equal as float64
QUANTITIES = ["250", "1.000", "4.625", "980", "3.500"]


@pytest.fixture
def table_path(tmp_path):
    return tmp_path / "table.csv"


@pytest.mark.parametrize("codes", [LONG_CODES, ["2.1", "2.10", "2.9"], ["7", "07", "7.0"], ["a", "A", "b"]])
def test_declared_category_keeps_spellings_distinct(table_path, codes):
    features = fit_features(read_table(table_path, build_frame_with_target(code=codes), types={"code": "category"}))
    assert features.columns[0].categories == sorted(codes)
    expected = np.eye(3)[[sorted(codes).index(code) for code in codes]]
    for actual in (encode_file(features, table_path), encode_frame(features, pd.read_csv(table_path, dtype=str))):
        np.testing.assert_array_equal(actual[:3, :3], expected)


def test_numeric_cell_matches_category_only_if_unambiguous(table_path):
    frame = build_frame_with_target(code=[*LONG_CODES, "2.1", "2.10", "2.9"])
    raw_dataset = read_table(table_path, frame, types={"code": "category"})
    column = fit_features(raw_dataset).columns[0]
    cells = pd.Series([int(LONG_CODES[1]), 2.9, 81230000000000009], dtype=object)
    assert column.compute_category_codes(parse_cells(raw_dataset, cells)).tolist() == [4, 2, -1]
    for cell in (2.1, float(LONG_CODES[1])):
        with pytest.raises(InputError, match=r"row 0, column code: .* Pass the column as text"):
            parse_cells(raw_dataset, [cell])


@pytest.mark.parametrize("codes", [LONG_CODES, ["2.1", "2.10", "2.9"], ["7", "07", "8"]])
def test_distinct_cells_that_parse_to_one_number_add_note(table_path, codes):
    raw_dataset = read_table(table_path, build_frame_with_target(code=codes))
    assert "parse to the same number. If they are codes, set data.types.code=category." in raw_dataset.notes[0]
    assert raw_dataset.excluded_columns.get("code") != "constant"


@pytest.mark.parametrize("template", ["{}xx", "{}**", "9{}X"])
def test_masked_codes_are_categorical(table_path, template):
    frame = build_frame_with_target(zip=[template.format(prefix) for prefix in range(410, 420)])
    assert read_table(table_path, frame).table_features.columns[0].kind == "category"


@pytest.mark.parametrize("name", ["store_id", "ManagerID"])
@pytest.mark.parametrize(
    "id_values",
    [range(100, 104), range(100, 125), [f"S{number}" for number in range(25)], [*map(int, LONG_CODES)]],
    ids=["few integers", "many integers", "strings", "long integers"],
)
def test_repeated_ids_are_categorical(table_path, name, id_values):
    frame = build_frame_with_target(**{name: list(id_values)})
    features = fit_features(read_table(table_path, frame))
    assert len(features.columns[0].categories) == frame[name].nunique()
    np.testing.assert_array_equal(encode_frame(features, frame), encode_file(features, table_path))


def test_id_with_few_duplicates_is_excluded(table_path):
    raw_dataset = read_table(table_path, build_frame_with_target(order_id=range(7000, 7385, 7)))
    assert raw_dataset.excluded_columns == {"order_id": "an id"}


@pytest.mark.parametrize(
    ("small_unit", "large_unit", "ratio"),
    [("mW", "MW", 1e9), ("Mb", "MB", 8), ("Mbps", "MBps", 8), ("kWh", "MWh", 1e3), ("cm", "m", 100)],
)
@pytest.mark.parametrize("period", [2, 30])
def test_units_with_different_prefixes_are_converted(table_path, small_unit, large_unit, ratio, period):
    cells = [f"{10 + index} {large_unit if index % period else small_unit}" for index in range(60)]
    raw_dataset = read_table(table_path, build_frame_with_target(power=cells))
    small_value, large_value = parse_cells(raw_dataset, [f"300 {small_unit}", f"300{large_unit}"])
    assert large_value / small_value == pytest.approx(ratio)
    assert raw_dataset.x["power"][1] / raw_dataset.x["power"][0] == pytest.approx(1.1 * ratio)
    assert raw_dataset.notes[0].startswith("Converted power to")
    features = fit_features(raw_dataset)
    encode_frame(features, features.build_example())
    with pytest.raises(InputError, match="has no unit"):
        parse_cells(raw_dataset, [300])


@pytest.mark.parametrize(("unit", "case_variant"), [("mg", "Mg"), ("mSv", "MSv")])
def test_inconvertible_units_raise_error_with_row_of_each(table_path, unit, case_variant):
    cells = [f"{10 + index} {unit if index % 3 else case_variant}" for index in range(60)]
    with pytest.raises(InputError, match=f"'11 {unit}' in row 3 and '10 {case_variant}' in row 2.*data.types.dose"):
        read_table(table_path, build_frame_with_target(dose=cells))


@pytest.mark.parametrize(
    "spellings", [("kW", "KW", "kw"), ("mg", "MG"), ("mg/dl", "mg/dL"), ("GB", "gb"), ("mph", "MPH"), ("min", "Min")]
)
def test_insignificant_letter_case_is_one_unit(table_path, spellings):
    cells = [f"{10 + index} {spellings[index % len(spellings)]}" for index in range(60)]
    assert read_table(table_path, build_frame_with_target(amount=cells)).x["amount"].tolist() == list(range(10, 70))


def test_unit_prefix_in_other_case_is_rejected_at_prediction(table_path):
    raw_dataset = read_table(table_path, build_frame_with_target(power=[f"{index} MW" for index in range(60)]))
    assert parse_cells(raw_dataset, ["300 MW", 300, None]).tolist()[:2] == [300, 300]
    with pytest.raises(InputError, match="'300 mW' is not a number"):
        parse_cells(raw_dataset, ["300 mW"])


def test_categories_with_different_units_stay_distinct(table_path):
    raw_dataset = read_table(table_path, build_frame_with_target(power=["5 mW", "5 MW", "Off", "off"]))
    assert fit_features(raw_dataset).columns[0].categories == ["5 MW", "5 mW", "off"]


@pytest.mark.parametrize("suffix", [".tsv", ".psv", ".csv"])
def test_ambiguous_thousands_separator_requires_decimal_key(table_path, suffix):
    table_path = table_path.with_suffix(suffix)
    with pytest.raises(InputError, match=r"row 3, column quantity: '1\.000' .* data\.decimal"):
        read_table(table_path, build_frame_with_target(quantity=QUANTITIES))
    assert read_table(table_path, decimal="comma").x["quantity"][:3].tolist() == [250, 1000, 4625]
    assert read_table(table_path, decimal="point").x["quantity"][:3].tolist() == [250, 1, 4.625]


@pytest.mark.parametrize("unambiguous_cell", ["0.125", "4.5", "1200"])
def test_one_unambiguous_cell_determines_decimal_mark(table_path, unambiguous_cell):
    frame = build_frame_with_target(quantity=[*QUANTITIES, unambiguous_cell])
    assert read_table(table_path.with_suffix(".tsv"), frame).x["quantity"][1] == 1


@pytest.mark.parametrize("types", [{}, {"quantity": "number"}])
def test_ambiguous_float_is_rejected_in_dot_thousands_column(table_path, types):
    raw_dataset = read_table(table_path, build_frame_with_target(quantity=QUANTITIES), decimal="comma", types=types)
    for cells in ([830.5], [4.625], [5.0], [5.0, "1.200"]):
        with pytest.raises(InputError, match=r"row 0, column quantity: .* is a float"):
            parse_cells(raw_dataset, cells)
    for cell, expected in (("5.000", 5000), ("830,5", 830.5), (5, 5), (830.0, 830), (4625.5, 4625.5)):
        assert parse_cells(raw_dataset, [cell])[0] == parse_cells(raw_dataset, [cell, "1.200.000"])[0] == expected


def test_serial_dates_are_inferred_by_column_name_or_add_note(table_path):
    serial_dates = np.random.default_rng(0).integers(44_000, 46_000, 60)
    raw_dataset = read_table(table_path, build_frame_with_target(joined=serial_dates, other=serial_dates))
    assert [column.kind for column in raw_dataset.table_features.columns[:2]] == ["date", "number"]
    assert "data.types.other=date" in raw_dataset.notes[1]


def test_row_encoder_cache_is_bounded_in_bytes(table_path, monkeypatch):
    monkeypatch.setattr(row_encoder, "_MAX_CACHE_BYTES", 50_000)
    features = fit_features(read_table(table_path, build_frame_with_target(color=["red", "blue"])))
    encoder = row_encoder.RowEncoder(features)
    for cell_length in (*range(10_000, 10_010), 60_000):
        encoder.encode_row(pd.DataFrame({"color": ["x" * cell_length], "size": [1]}))
        assert 0 < sum(len(cell) + inputs.nbytes for (_, cell), inputs in encoder.cache.items()) <= 50_000
