"""Test date and duration parsing: `data.formats`, months, time zone names, and two-part times such as 3:23."""

import datetime

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.config.compose import ConfigRequest
from pipeline.errors import InputError
from pipeline.serving import time_formats
from tests.data.support import (
    build_frame_with_target,
    convert_to_days,
    encode_file,
    encode_frame,
    fit_features,
    parse_cells,
    read_table,
    round_trip_json,
)

MONTHS = pd.date_range("1993-01-01", periods=60, freq="MS")
LAP_TIMES = [f"{minute}:{minute + 20}" for minute in range(3, 20)]


@pytest.fixture
def table_path(tmp_path):
    return tmp_path / "table.csv"


def test_format_is_literal_text_in_overrides_and_config_files(tmp_path):
    config_path = tmp_path / "config.yaml"
    config_path.write_text('data: {name: table, formats: {lap: "%M:%S", "a.b": "%d,%m (%Y)"}}')
    overrides = ["data=table", "data.formats.lap=%M:%S", "data.formats.a.b=%d,%m (%Y)"]
    for request in (ConfigRequest.from_overrides(overrides), ConfigRequest.from_overrides([], config_file=config_path)):
        assert request.compose_config().data.formats == {"lap": "%M:%S", "a.b": "%d,%m (%Y)"}


def test_empty_formats_are_omitted_from_identity_fields():
    assert "formats" not in ConfigRequest.from_overrides(["data=table"]).compose_config().data.get_identity_fields()


@pytest.mark.parametrize("time_format", ["%Q", "mm:ss", "%Y%", "%d.%m", "%Y-%M-%d", "%I:%M", "%Y-%W", "%H:%H"])
def test_invalid_format_raises_config_error(time_format):
    with pytest.raises(InputError, match=r"data\.formats\.lap="):
        ConfigRequest.from_overrides(["data=table", f"data.formats.lap={time_format}"]).compose_config()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"formats": {"lpa": "%M:%S"}}, "data.formats: there is no column lpa. Did you mean lap"),
        ({"formats": {"lap": "%m.%Y"}}, "row 2, column lap: '3:23' does not match the format %m.%Y"),
        ({"formats": {"lap": "%M.%S"}}, "row 2, column lap: '3:23' does not match the format %M.%S"),
        ({"formats": {"lap": "%M:%S"}, "types": {"lap": "category"}}, "contradicts data.formats.lap"),
    ],
)
def test_format_that_does_not_match_table_is_rejected(table_path, overrides, message):
    with pytest.raises(InputError, match=message):
        read_table(table_path, build_frame_with_target(lap=LAP_TIMES), **overrides)


@pytest.mark.parametrize("time_format", ["%m.%Y", "%Y.%m", "%Y%m", "%d%m%y", "%b-%y", "%Y-%d-%m", "Month %m of %Y"])
def test_formatted_dates_encode_identically_from_file_frame_and_json(table_path, time_format):
    text_frame = build_frame_with_target(month=MONTHS.strftime(time_format))
    raw_dataset = read_table(table_path, text_frame, formats={"month": time_format})
    assert raw_dataset.x["month"].tolist() == convert_to_days(MONTHS)
    features, typed_frame = fit_features(raw_dataset), build_frame_with_target(month=MONTHS)
    expected = features.encode_rows(raw_dataset.x)
    np.testing.assert_array_equal(encode_file(features, table_path), expected)
    json_frames = round_trip_json(typed_frame), round_trip_json(typed_frame, date_format="iso")
    for frame in (pd.read_csv(table_path), typed_frame, *json_frames):
        np.testing.assert_array_equal(encode_frame(features, frame), expected)
    encode_frame(features, features.build_example())


@given(
    st.lists(st.datetimes(datetime.datetime(1931, 1, 1), datetime.datetime(2030, 1, 1)), min_size=1, max_size=5),
    st.sampled_from(["%d%m%y%H%M", "%Y%j.%H%M", "%I.%M %p, %d %B '%y", "%G-W%V-%u %H:%M"]),
)
def test_formatted_date_round_trips(timestamps, time_format):
    cells = pd.Series([timestamp.strftime(time_format) for timestamp in timestamps])
    expected = convert_to_days(timestamp.replace(second=0, microsecond=0) for timestamp in timestamps)
    actual = time_formats.parse_formatted_dates(cells, time_format, 2030, None, {})
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    ("time_format", "cell", "expected_seconds"),
    [
        ("%M:%S", "75:30.5", 4530.5),
        ("%M:%S", "-0:30", -30),
        ("%M:%S", "1:00:01", 3601),
        ("%M.%S", 7.3, 450),
        ("%H%M", 130, 5400),
        ("%M'%S\"%f", "1'02\"25", 62.25),
        ("%I.%M%p", "12.30am", 1800),
        ("%S", 90.5, 90.5),
    ],
)
def test_formatted_time_is_parsed_to_hours(time_format, cell, expected_seconds):
    actual = time_formats.parse_formatted_hours(pd.Series([cell, None]), time_format)
    np.testing.assert_allclose(actual, [expected_seconds / 3600, np.nan])


def test_two_part_times_are_minutes_if_they_roll_over_to_hours(table_path):
    frame = build_frame_with_target(finish=[*LAP_TIMES, "48:10", "59:59", "1:00:07", "1:21:00"])
    actual = parse_cells(read_table(table_path, frame), ["45:00", "0:45:00", "1:30:00"])
    np.testing.assert_allclose(actual, [0.75, 0.75, 1.5])


def test_two_part_times_with_fraction_are_minutes(table_path):
    raw_dataset = read_table(table_path, build_frame_with_target(lap=[f"{lap_time}.5" for lap_time in LAP_TIMES]))
    assert raw_dataset.x["lap"][0] == pytest.approx(203.5 / 3600)


@pytest.mark.parametrize("cells", [LAP_TIMES, [*LAP_TIMES, "48:10"]], ids=["clock", "duration"])
def test_two_part_times_default_to_hours_unless_format_is_set(table_path, cells):
    raw_dataset = read_table(table_path, build_frame_with_target(lap=cells))
    expected_note = "Read 3:23 in lap as hours and minutes. data.formats.lap=%M:%S reads minutes and seconds."
    assert raw_dataset.notes == [expected_note]
    assert parse_cells(raw_dataset, ["7:30"]) == 7.5
    assert parse_cells(read_table(table_path, formats={"lap": "%M:%S"}), ["7:30"]) == pytest.approx(7.5 / 60)


@pytest.mark.parametrize(("reader_version", "expected_hours"), [(2, 45), (3, 0.75)])
def test_duration_target_is_parsed_according_to_reader_version(table_path, reader_version, expected_hours):
    frame = build_frame_with_target(finish=["45:00", *LAP_TIMES, "1:00:07"])
    assert read_table(table_path, frame, target=["finish"], reader=reader_version).y["finish"][0] == expected_hours


@pytest.mark.parametrize("time_format", ["%b-%Y", "%B %Y", "%b. %Y", "%Y %b", "%m/%Y", "%b-%y"])
def test_month_with_year_is_inferred_as_date(table_path, time_format):
    raw_dataset = read_table(table_path, build_frame_with_target(opened=MONTHS.strftime(time_format)))
    assert raw_dataset.x["opened"].tolist() == convert_to_days(MONTHS)


def test_month_with_ambiguous_day_or_year_adds_note_with_format_key(table_path):
    raw_dataset = read_table(table_path, build_frame_with_target(opened=[f"Mar-{number}" for number in range(10, 20)]))
    assert "data.formats.opened=%b-%y" in raw_dataset.notes[0]


def test_months_that_resemble_decimals_are_rejected(table_path):
    with pytest.raises(InputError, match=r"row 2, column opened: '01\.1993' .* data\.formats\.opened=%m\.%Y"):
        read_table(table_path, build_frame_with_target(opened=MONTHS.strftime("%m.%Y")))


@pytest.mark.parametrize("zone", ["America/Chicago", "America/Los_Angeles", "Europe/Berlin", "Australia/Adelaide"])
@pytest.mark.parametrize(
    ("time_format", "is_explicit"),
    [("%Y-%m-%d %H:%M:%S %Z", False), ("%a %b %d %H:%M:%S %Z %Y", False), ("%Hh%M %Z %d%m%Y", True)],
)
def test_time_zone_names_are_converted_to_utc(table_path, zone, time_format, is_explicit):
    timestamps = pd.date_range("2023-01-01 09:30", periods=60, freq="6D")
    cells = timestamps.tz_localize("UTC").tz_convert(zone).strftime(time_format)
    formats = {"seen": time_format} if is_explicit else {}
    raw_dataset = read_table(table_path, build_frame_with_target(seen=cells), formats=formats)
    for actual in (raw_dataset.x["seen"], parse_cells(raw_dataset, cells)):
        np.testing.assert_allclose(actual, convert_to_days(timestamps), rtol=0, atol=1e-7)


@pytest.mark.parametrize("zone", ["IST", "CST"])
def test_ambiguous_time_zone_is_rejected_unless_format_is_set(table_path, zone):
    time_format = f"%Y-%m-%d %H:%M {zone}"
    with pytest.raises(InputError, match=f"row 2, column seen: .* has the time zone {zone}.*data.formats.seen"):
        read_table(table_path, build_frame_with_target(seen=MONTHS.strftime(time_format)))
    assert read_table(table_path, formats={"seen": time_format}).x["seen"].tolist() == convert_to_days(MONTHS)
