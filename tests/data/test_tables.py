"""Reading tables: file formats and dialects, invalid input, excluded columns, data leakage and splits."""

import gzip
import shlex

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.data.readers import table_file
from pipeline.errors import InputError
from pipeline.evaluation.metrics import get_primary_metric
from pipeline.serving import cells
from tests.data.customer_table import (
    CLEAN,
    CUSTOMERS,
    NARROW_CUSTOMERS,
    ROW_COUNT,
    SPLITS,
    assert_datasets_equal,
    prepare_table,
)
from tests.support import load_split_array, prepare_config_and_dataset, require_shared_file, run_cli

LINES = CLEAN.splitlines(keepends=True)
CSV_VARIANTS = {
    "semicolons and decimal commas": CUSTOMERS.to_csv(index=False, sep=";", decimal=","),
    "tabs": CUSTOMERS.to_csv(index=False, sep="\t"),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "title rows": "Customers, 2024\nExported on Monday,,,,\n\n" + CLEAN,
    "empty rows": CLEAN.replace("No\n", "No\n\n", 3).replace("Yes\n", "Yes\n,,,,\n", 3) + "\n\n",
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "index column": CUSTOMERS.to_csv(),
    "padding and case": CLEAN.replace(",Yes", ", YES ", 5).replace("Nord", "nord ", 5).replace("churned", " Churned"),
    "day first": CUSTOMERS.to_csv(index=False, date_format="%d.%m.%Y"),
    "month first": CUSTOMERS.to_csv(index=False, date_format="%m/%d/%y"),
    "month names": CUSTOMERS.to_csv(index=False, date_format="%b %d, %Y"),
    "currency": CUSTOMERS.to_csv(index=False, float_format="${:,.2f}".format, na_rep="N/A"),
    "rows without a target": CLEAN + "1,2,Nord,2023-01-01,\n1,2,Nord,2023-01-01,NA\n",
}


@pytest.fixture(scope="module")
def clean_dataset(tmp_path_factory):
    return prepare_table(tmp_path_factory.mktemp("clean"), CLEAN)


def replace_cell(row_index, column_name, value):
    """Return the CSV text of `CUSTOMERS` with one cell replaced by `value`."""
    frame = CUSTOMERS.astype({column_name: object})
    frame.loc[row_index, column_name] = value
    return frame.to_csv(index=False)


def test_columns_are_encoded_by_type_and_scaled_on_training_rows(clean_dataset):
    assert [(column.name, column.kind, column.encoded_width) for column in clean_dataset.info.features.columns] == [
        ("income", "number", 2),
        ("visits", "number", 1),
        ("région", "category", 3),
        ("joined", "date", 5),
    ]
    x = load_split_array(clean_dataset, "x", "train")
    assert (x[:, 2].mean(), x[:, 2].std()) == pytest.approx((0, 1), abs=1e-6)
    assert (x[x[:, 1] == 1, 0] == 0).all()
    assert sum(load_split_array(clean_dataset, "x", split)[:, 1].sum() for split in SPLITS) == 4
    assert clean_dataset.info.target.classes == ["No", "Yes"]


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_produce_the_same_arrays(tmp_path, clean_dataset, variant):
    assert_datasets_equal(prepare_table(tmp_path, CSV_VARIANTS[variant]), clean_dataset)


@pytest.mark.parametrize(
    ("filename", "content", "overrides"),
    [
        ("t.csv.gz", gzip.compress(CLEAN.encode()), {}),
        ("t.zip", lambda path: CUSTOMERS.to_csv(path, index=False), {}),
        ("t.parquet", lambda path: CUSTOMERS.to_parquet(path), {}),
        ("t.xlsx", lambda path: CUSTOMERS.to_excel(path, index=False, startrow=2, startcol=1), {}),
        ("t.txt", CUSTOMERS.to_csv(index=False, sep=" ", na_rep="?").replace(" 20", " \t  20"), {}),
        ("t.csv", CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
        ("t.csv", CLEAN.partition("\n")[2], {"target": -1}),
    ],
    ids=["gzip", "zip", "parquet", "xlsx", "spaces", "cp1252", "no header"],
)
def test_file_formats_produce_the_same_arrays(tmp_path, clean_dataset, filename, content, overrides):
    assert_datasets_equal(prepare_table(tmp_path, content, filename=filename, **overrides), clean_dataset)


@pytest.mark.parametrize("chunk_row_count", [7, 25])  # chunks of up to MAX_FOOTER_ROWS rows are merged
def test_chunk_size_does_not_change_the_arrays(tmp_path, monkeypatch, clean_dataset, chunk_row_count):
    monkeypatch.setattr(table_file, "get_chunk_row_count", lambda _: chunk_row_count)
    assert_datasets_equal(prepare_table(tmp_path, CSV_VARIANTS["empty rows"]), clean_dataset)


@pytest.mark.parametrize("head_row_count", [2000, 30])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("churned", "chruned"), "no column churned. Did you mean chruned"),
        (CUSTOMERS.assign(churned="No").to_csv(index=False), "only the class 'No'"),
        (replace_cell(70, "income", "inf"), r"table\.csv: row 72, column income: 'inf' is not a finite"),
        (
            replace_cell(70, "income", "soon"),
            r"table\.csv: row 72, column income: 'soon' is not a number.*data\.types\.income",
        ),
        (replace_cell(70, "joined", "2023-02-31"), "row 72, column joined"),
        ("".join([*LINES[:80], "1,2,Nord\n", *LINES[80:]]), "row 81 has 3 cells"),
        ("".join([*LINES[:80], "1,2,3,Nord,2023-01-01,No\n", *LINES[80:]]), "row 81 has 6 cells"),
        ("".join([*LINES[:80], "1,2,Nord,2023-01-01,No,,,8\n", *LINES[80:]]), "row 81 has 8 cells"),
        ("", "is empty"),
        (LINES[0], "no rows"),
        (CLEAN.encode("cp1252"), r"data\.encoding"),
        (CLEAN.encode("utf-16"), r"data\.encoding"),
        (CLEAN.replace("visits", "Income"), "both named"),
        (CUSTOMERS.assign(joined="01/02/2024").to_csv(index=False), r"row 2, column joined.*data\.day_first"),
        (
            CUSTOMERS.assign(income=[f"1,{100 + 7 * index}" for index in range(ROW_COUNT)]).to_csv(
                index=False, sep=";"
            ),
            r"data\.decimal",
        ),
    ],
    ids=lambda value: value[:30] if len(value) < 90 else "",
)
def test_invalid_input_is_rejected_with_its_location(tmp_path, monkeypatch, content, message, head_row_count):
    monkeypatch.setattr(table_file, "MAX_HEAD_ROWS", head_row_count)
    with pytest.raises(InputError, match=message):
        prepare_table(tmp_path, content)


def test_data_types_overrides_inferred_types(tmp_path):
    content, types = replace_cell(70, "income", "soon"), {"income": "number", "visits": "category"}
    columns = prepare_table(tmp_path, content, types=types).info.features.columns
    assert [column.kind for column in columns[:2]] == ["number", "category"]


@given(st.integers(-(10**11), 10**11), st.sampled_from(["point", "comma"]), st.booleans())
def test_formatted_numbers_round_trip(cents, decimal, has_thousands_separator):
    text = f"{cents / 100:{',' * has_thousands_separator}.2f}"
    text = text.translate(str.maketrans(",.", ".,")) if decimal == "comma" else text
    assert cells.parse_numbers(pd.Series([text]), decimal)[0] == cents / 100


def test_infrequent_categories_are_pooled(tmp_path):
    regions = [f"town {index}" if index < 12 else "City" for index in range(ROW_COUNT)]
    column = prepare_table(tmp_path, NARROW_CUSTOMERS.assign(région=regions)).info.features.columns[2]
    assert (column.categories, column.has_infrequent_category) == (["city"], True)


def test_row_numbers_ids_and_constants_are_excluded(tmp_path):
    generator = np.random.default_rng(1)
    extra_columns = {
        "n": generator.permutation(ROW_COUNT),
        "customerID": generator.integers(0, 10**9, ROW_COUNT),
        "name": [f"p{index}" for index in range(ROW_COUNT)],
        "year": 2024,
    }
    info = prepare_table(tmp_path, CUSTOMERS.assign(**extra_columns)).info
    assert info.excluded_columns.keys() == extra_columns.keys()


@pytest.mark.parametrize(
    ("extra_columns", "target", "leaking_names"),
    [
        ({"status": CUSTOMERS["churned"].map({"Yes": "gone", "No": "here"})}, "churned", ["status"]),
        (
            {"days": (CUSTOMERS["churned"] == "Yes") * 100 + np.random.default_rng(1).random(ROW_COUNT)},
            "churned",
            ["days"],
        ),
        ({"total (€)": CUSTOMERS["income"] * 2 - CUSTOMERS["visits"]}, "income", ["visits", "total (€)"]),
        ({"log": np.log(CUSTOMERS["income"])}, "income", ["log"]),
    ],
)
def test_target_leakage_error_suggests_two_working_overrides(tmp_path, extra_columns, target, leaking_names):
    with pytest.raises(InputError) as error_info:
        prepare_table(tmp_path, NARROW_CUSTOMERS.assign(**extra_columns), target=target)
    description, drop_override, allow_override = str(error_info.value).splitlines()
    assert f"exactly from {', '.join(leaking_names)}:" in description
    overrides = ("data=table", f"data.path={tmp_path}/table.csv", f"data.target={target}")
    _, dataset = prepare_config_and_dataset(tmp_path, *overrides, *shlex.split(drop_override))
    assert list(dataset.info.excluded_columns) == leaking_names
    _, dataset = prepare_config_and_dataset(tmp_path, *overrides, allow_override.strip())
    assert "follows exactly" in dataset.info.notes[-1]


def test_time_split_tests_on_the_latest_rows(tmp_path):
    dataset = prepare_table(tmp_path, CLEAN, time="joined", types={"joined": "date"})
    train, val, test = (load_split_array(dataset, "x", split)[:, 6] for split in SPLITS)
    assert train.max() < val.min() <= val.max() < test.min()


def test_group_split_assigns_each_group_to_one_split(tmp_path):
    frame = NARROW_CUSTOMERS.assign(patient=np.arange(ROW_COUNT) // 3)
    dataset = prepare_table(tmp_path, frame, group="patient", types={"patient": "number"})
    groups_by_split = [set(load_split_array(dataset, "x", split)[:, -1]) for split in SPLITS]
    assert sum(map(len, groups_by_split)) == 40


def test_test_file_is_matched_by_column_name_and_excluded_from_fitting(tmp_path):
    CUSTOMERS.iloc[:30, ::-1].assign(visits=100, région="Mars").to_csv(tmp_path / "test.csv", index=False, sep=";")
    dataset = prepare_table(tmp_path, CLEAN, test_path=f"{tmp_path}/test.csv")
    assert dataset.info.row_counts["test"] == 30
    assert load_split_array(dataset, "x", "test")[:, 2].min() > 30
    assert not load_split_array(dataset, "x", "test")[:, 3:6].any()


@pytest.mark.parametrize(("labels", "expected_classes"), [(("07", "10"), ["07", "10"]), (("-1", "1"), [-1, 1])])
def test_numeric_labels_keep_their_spelling(tmp_path, labels, expected_classes):
    frame = NARROW_CUSTOMERS.assign(churned=np.where(CUSTOMERS["churned"] == "Yes", *labels))
    assert prepare_table(tmp_path, frame).info.target.classes == expected_classes


def test_data_task_overrides_the_inferred_task(tmp_path):
    dataset = prepare_table(tmp_path, NARROW_CUSTOMERS, target="visits", task="regression")
    assert dataset.info.target.task == "regression"


@pytest.mark.parametrize(
    ("filename", "target", "row_count", "task", "excluded_names", "metric"),
    [
        ("penguins.csv", "species", 344, "classification", [], "accuracy"),
        ("winequality-red.csv", "quality", 1599, "classification", [], "balanced_accuracy"),
        ("iris.csv", "-1", 150, "classification", [], "accuracy"),
        ("oil-spill.csv", "-1", 937, "classification", ["22"], "balanced_accuracy"),
        ("glass.data", "-1", 214, "classification", ["0"], "balanced_accuracy"),
        ("auto-mpg.data", "0", 398, "regression", ["8"], "rmse"),
        ("ENB2012_data.xlsx", "[Y1,Y2]", 768, "regression", [], "rmse"),
    ],
)
def test_public_tables_need_only_a_path_and_a_target(
    tmp_path, filename, target, row_count, task, excluded_names, metric
):
    path = require_shared_file(f"tables/{filename}")
    info = prepare_config_and_dataset(tmp_path, "data=table", f"data.path={path}", f"data.target={target}")[1].info
    assert sum(info.row_counts.values()) == row_count
    assert (info.target.task, get_primary_metric(info.target)) == (task, metric)
    assert list(info.excluded_columns) == excluded_names


def test_bike_sharing_leakage_aborts_a_sweep_and_is_reported_by_inspect(store):
    overrides = ["data=table", f"data.path={require_shared_file('tables/bike-sharing-daily.csv')}", "data.target=cnt"]
    assert "'data.drop=[casual,registered]'" in run_cli("sweep", *overrides, store=store, expected_exit_code=2).stderr
    output = " ".join(run_cli("inspect", *overrides).stdout.split())
    for expected in ("instant excluded: a row number", "dteday date", "follows exactly from casual, registered"):
        assert expected in output


def test_time_split_keeps_rows_with_duplicate_features(tmp_path):
    days, sales = pd.date_range("2021-01-01", periods=1000), np.random.default_rng(1).normal(size=1000)
    frame = pd.DataFrame({"date": days, "weekday": days.day_name(), "sales": sales})
    info = prepare_table(tmp_path, frame, target="sales", time="date").info
    assert info.row_counts == {"train": 720, "val": 80, "test": 200}


def test_type_of_a_column_that_is_empty_in_the_head_is_inferred_from_later_rows(tmp_path, monkeypatch):
    content = NARROW_CUSTOMERS.assign(income=CUSTOMERS["income"].where(CUSTOMERS.index > 40)).to_csv(index=False)
    expected = prepare_table(tmp_path, content)
    monkeypatch.setattr(table_file, "MAX_HEAD_ROWS", 30)
    assert_datasets_equal(prepare_table(tmp_path, content + "\n"), expected)  # a new hash, so the cache is not used


def test_dots_in_a_semicolon_separated_file_may_be_thousands_separators(tmp_path):
    incomes = [f"{37 * index * index:,}".replace(",", ".") for index in range(ROW_COUNT)]
    content = CUSTOMERS.assign(income=incomes).to_csv(index=False, sep=";")
    with pytest.raises(InputError, match=r"data\.decimal"):
        prepare_table(tmp_path, content)
    assert prepare_table(tmp_path, content, decimal="comma").info.features.columns[0].fill_value > 100_000


def test_spaces_and_apostrophes_are_stripped_only_as_thousands_separators():
    raw = pd.Series(["1'234'567", "1 234.5 €", "- 5", "5'11", "12 %", "(7)"])
    actual = cells.parse_numbers(raw, "point", lenient=True)
    np.testing.assert_array_equal(actual, [1234567, 1234.5, np.nan, np.nan, 0.12, -7])


def test_na_is_a_class_if_the_target_is_typed_as_category(tmp_path):
    frame = NARROW_CUSTOMERS.assign(churned=np.random.default_rng(1).choice(["NA", "EU", "APAC"], ROW_COUNT))
    assert "data.types.churned=category" in prepare_table(tmp_path, frame).info.notes[0]
    assert prepare_table(tmp_path, frame, types={"churned": "category"}).info.target.classes == ["APAC", "EU", "NA"]


def test_saved_index_invoice_numbers_and_unique_lists_are_excluded(tmp_path):
    frame = CUSTOMERS.assign(
        invoice=[f"2023-{index:05}" for index in range(ROW_COUNT)], tags=[[index, 1] for index in range(ROW_COUNT)]
    ).sample(frac=0.6, random_state=0)
    assert prepare_table(tmp_path, frame.to_csv()).info.excluded_columns.keys() == {"0", "invoice", "tags"}
    parquet_info = prepare_table(tmp_path, frame.to_parquet, filename="t.parquet").info
    assert parquet_info.excluded_columns.keys() == {"__index_level_0__", "invoice", "tags"}


def test_column_with_zero_training_variance_is_not_scaled(tmp_path):
    NARROW_CUSTOMERS.assign(rate=0.2).to_csv(tmp_path / "test.csv", index=False)
    frame = NARROW_CUSTOMERS.assign(rate=0.1)
    dataset = prepare_table(tmp_path, frame, types={"rate": "number"}, test_path=f"{tmp_path}/test.csv")
    assert load_split_array(dataset, "x", "test")[:, -1] == pytest.approx(0.1)
