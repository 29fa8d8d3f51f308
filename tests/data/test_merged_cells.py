"""Merged ranges in a workbook's data rows, header and titles."""

import numpy as np
import openpyxl
import pandas as pd
import pytest

from tests.data.support import build_frame_with_target, encode_file, fit_features, read_table

FRAME = build_frame_with_target(
    patient=np.repeat([f"P{number}" for number in range(20)], 3),
    ward=np.repeat(["east", "west"], 30),
    low=np.random.default_rng(1).integers(60, 90, 60),
)
ROWS = FRAME.to_numpy().tolist()
HEADER = list(FRAME)


def write_workbook(path, leading_rows, ranges, rows=ROWS):
    """Write `rows` with `patient` and `ward` merged by value, below `leading_rows`, and also merge `ranges`."""
    workbook, first_row_number = openpyxl.Workbook(), len(leading_rows) + 1
    for row in [*leading_rows, *rows]:
        workbook.active.append(row)
    patient_ranges = [f"A{first_row_number + index}:A{first_row_number + index + 2}" for index in range(0, 60, 3)]
    ward_ranges = [f"B{first_row_number + index}:B{first_row_number + index + 29}" for index in (0, 30)]
    for cell_range in [*ranges, *patient_ranges, *ward_ranges]:
        workbook.active.merge_cells(cell_range)
    workbook.save(path)
    return path


def assert_read_as_unmerged(path, expected_names=HEADER):
    """Assert that the workbook at `path` is read as `FRAME`, both in training and at prediction."""
    raw_dataset = read_table(path, group="patient")
    assert raw_dataset.table_features.header == expected_names
    assert raw_dataset.group_ids.tolist() == np.repeat(range(20), 3).tolist()
    assert raw_dataset.x.to_numpy().tolist() == [row[1:4] for row in ROWS]
    assert raw_dataset.y["y"].tolist() == FRAME["y"].tolist()
    features = fit_features(raw_dataset)
    np.testing.assert_array_equal(encode_file(features, path), features.encode_rows(raw_dataset.x))


@pytest.mark.parametrize(
    ("leading_rows", "ranges"),
    [
        ([HEADER], []),
        ([["Study of 2024"], [], HEADER], ["A1:E2"]),
        ([["Who", None, "Measured"], HEADER], ["A1:B1", "C1:E1"]),
        ([HEADER, []], [f"{letter}1:{letter}2" for letter in "ABCDE"]),
        ([["patient", "ward", "Pulse", None, "y"], [None, None, "low", "size"]], ["A1:A2", "B1:B2", "C1:D1", "E1:E2"]),
        ([["patient", "ward", "Pulse", None, "y"], [None, None, "low", "size"]], ["C1:D1"]),
        ([HEADER, [None, None, "bpm", "cm"]], ["A1:A2", "B1:B2", "E1:E2"]),
    ],
    ids=["plain", "title", "headings", "tall header", "two levels", "subheadings", "units"],
)
def test_merged_range_value_fills_all_its_cells(tmp_path, leading_rows, ranges):
    assert_read_as_unmerged(write_workbook(tmp_path / "table.xlsx", leading_rows, ranges))


def test_duplicate_column_names_are_prefixed_with_their_merged_heading(tmp_path):
    leading_rows = [["Who", None, "Pulse", None], ["patient", "level", "level", "size", "y"]]
    path = write_workbook(tmp_path / "table.xlsx", leading_rows, ["A1:B1", "C1:D1"])
    assert_read_as_unmerged(path, ["patient", "Who level", "Pulse level", "size", "y"])


def test_merged_footnote_is_not_a_data_row(tmp_path):
    path = write_workbook(tmp_path / "table.xlsx", [HEADER], ["A62:E62"], [*ROWS, ["Source: ward"]])
    assert read_table(path).y["y"].tolist() == FRAME["y"].tolist()


def test_horizontally_merged_value_fills_its_columns(tmp_path):
    raw_dataset = read_table(write_workbook(tmp_path / "table.xlsx", [HEADER], ["C5:D5"]), group="patient")
    assert raw_dataset.x["size"][3] == FRAME["low"][3]


@pytest.mark.parametrize("suffix", [".xlsx", ".ods"])
def test_merged_pandas_multiindex_is_filled(tmp_path, suffix):
    path = tmp_path / f"table{suffix}"
    with pd.ExcelWriter(path) as writer:
        pd.DataFrame({"About": ["A study"]}).to_excel(writer, sheet_name="About")
        FRAME.set_index(["ward", "patient", "low"]).to_excel(writer, sheet_name="Data", startrow=2, startcol=1)
    raw_dataset = read_table(path, group="patient")
    assert raw_dataset.group_ids.tolist() == np.repeat(range(20), 3).tolist()
    assert raw_dataset.x["ward"].tolist() == FRAME["ward"].tolist()


def test_reader_2_leaves_merged_ranges_unfilled(tmp_path):
    raw_dataset = read_table(write_workbook(tmp_path / "table.xlsx", [HEADER], []), group="patient", reader=2)
    assert raw_dataset.x["ward"].count() == 2


def test_rows_without_a_group_are_counted_in_a_note(tmp_path):
    frame = FRAME.assign(patient=FRAME["patient"].mask(FRAME.index < 4))
    notes = read_table(tmp_path / "table.csv", frame, group="patient").notes
    assert notes == ["4 row(s) have no value in data.group=patient. Each is a separate group."]
