"""Files with real-world irregularities: summary rows, corrupt content, duplicate rows, rare labels, 16-bit images."""

import struct
import zlib

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from xopen import xopen

import pipeline
from pipeline.config.compose import ConfigRequest
from pipeline.data.readers import array_inputs, table_inputs
from pipeline.errors import InputError
from pipeline.evaluation.significance import compute_confidence_interval
from pipeline.stages.download import download_data
from pipeline.stages.prepare import fit_preprocessing, read_raw_dataset
from tests.data.customer_table import CLEAN, CUSTOMERS, ROW_COUNT, assert_datasets_equal, prepare_table
from tests.data.support import build_table_config
from tests.support import load_split_array, prepare_config_and_dataset, run_cli_subprocess

TOTALS = f"{CUSTOMERS['income'].sum():.2f},{CUSTOMERS['visits'].sum()}"
MEANS = f"{CUSTOMERS['income'].mean():.2f},{CUSTOMERS['visits'].mean():.2f}"
SALES = pd.DataFrame(
    {
        "shop": list("abc") * 20,
        "units": np.random.default_rng(1).integers(1, 50, 60),
        "cost": np.random.default_rng(2).normal(90, 20, 60).round(2),
    }
)


@pytest.fixture(scope="module")
def clean_dataset(tmp_path_factory):
    return prepare_table(tmp_path_factory.mktemp("clean"), CLEAN)


def build_total_row(frame, label):
    """Return a one-row frame with the column sums of `frame`, and `label` in the column `shop`."""
    return frame.sum().to_frame().T.assign(shop=label)


@pytest.mark.parametrize(
    ("content", "expected_note"),
    [
        (CLEAN + f"{TOTALS},Summe,,No\n", "Skipped row 122"),
        (CLEAN + f"\n{TOTALS},,合計,\n{MEANS},,平均,\n\n", "Skipped row 123, 124"),
        (CLEAN.replace("churned\n", "churned\n€/Jahr,Anzahl,,JJJJ-MM-TT,\n"), "row of units"),
    ],
    ids=["total", "total and mean", "units"],
)
def test_summary_and_units_rows_are_skipped_with_a_note(tmp_path, clean_dataset, content, expected_note):
    dataset = prepare_table(tmp_path, content)
    assert_datasets_equal(dataset, clean_dataset)
    assert expected_note in dataset.info.notes[0]


def test_last_row_with_large_values_is_not_a_summary_row(tmp_path):
    info = prepare_table(tmp_path, CLEAN + "99999,40,Nord,2023-01-01,No\n").info
    assert sum(info.row_counts.values()) == ROW_COUNT + 1


@pytest.mark.parametrize(
    "content",
    [
        pd.concat([SALES, build_total_row(SALES, "All")]).to_csv(index=False) + "\nSource: the till,,\n",
        pd.concat([build_total_row(SALES, "All"), SALES]),
        pd.concat(
            [
                SALES[:25],
                build_total_row(SALES[:25], "Q1"),
                SALES[25:],
                build_total_row(SALES[25:], "Q2"),
                build_total_row(SALES, "All"),
            ]
        ),
    ],
    ids=["above a footnote", "at the top", "subtotals"],
)
def test_total_rows_are_skipped_at_any_position(tmp_path, content):
    expected = prepare_table(tmp_path, SALES, target="cost")
    assert_datasets_equal(prepare_table(tmp_path, content, target="cost"), expected)


def test_sentinel_value_in_the_target_is_rejected_or_reported(tmp_path):
    content = SALES.to_csv(index=False)
    with pytest.raises(InputError, match="cost is -9999 in 2 row"):
        prepare_table(tmp_path, content + "a,1,-9999\nb,2,-9999\n", target="cost")
    assert "cost is -500" in prepare_table(tmp_path, content + "a,1,-500\n", target="cost").info.notes[0]


@pytest.mark.parametrize("filename", ["t.ods", "t.csv.zst", "t.csv.xz"])
def test_ods_zstd_and_xz_produce_the_same_arrays(tmp_path, clean_dataset, filename):
    def write_table(path):
        if path.suffix == ".ods":
            CUSTOMERS.to_excel(path, index=False)
        else:
            with xopen(path, "wt") as file:
                file.write(CLEAN)

    assert_datasets_equal(prepare_table(tmp_path, write_table, filename=filename), clean_dataset)


@pytest.mark.parametrize("filename", ["t.csv.gz", "t.csv.zst", "t.xlsx", "t.xls", "t.zip", "t.parquet"])
def test_error_names_the_corrupt_file(tmp_path, filename):
    with pytest.raises(InputError, match=filename):
        prepare_table(tmp_path, b"\x1f\x8b\x08\0" + bytes(range(200)), filename=filename)


def test_spreadsheet_error_values_are_missing_cells(tmp_path, clean_dataset):
    frame = CUSTOMERS.astype({"income": object}).fillna({"income": "#DIV/0!"})
    assert_datasets_equal(prepare_table(tmp_path, frame), clean_dataset)
    workbook_dataset = prepare_table(tmp_path, lambda path: frame.to_excel(path, index=False), filename="t.xlsx")
    assert_datasets_equal(workbook_dataset, clean_dataset)


def test_sheet_with_the_target_column_is_selected(tmp_path, clean_dataset):
    def write_workbook(path):
        with pd.ExcelWriter(path) as writer:
            pd.DataFrame({"Read me": ["Exported on Monday"]}).to_excel(writer, sheet_name="About")
            CUSTOMERS.to_excel(writer, sheet_name="Data", index=False)

    assert_datasets_equal(prepare_table(tmp_path, write_workbook, filename="t.xlsx"), clean_dataset)


@pytest.mark.parametrize(
    ("rows", "config_key"),
    [("1;1;Nord;01/02/2024\n1;1;Nord;13/02/2024\n", "day_first"), ("1,234;1;Nord;\n2,5;1;Nord;\n", "decimal")],
)
def test_ambiguous_cell_is_not_resolved_from_other_rows_at_prediction(tmp_path, clean_dataset, rows, config_key):
    path = tmp_path / "new.csv"
    path.write_text("income;visits;région;joined\n" + rows)
    with pytest.raises(InputError, match=f"row 2, .*data.{config_key}"):
        list(table_inputs.read_table_chunks(path, clean_dataset.info.features, [], build_table_config(), print, []))


def test_test_file_labels_are_matched_and_overlapping_rows_are_counted(tmp_path):
    test_frame = CUSTOMERS.assign(
        churned=CUSTOMERS["churned"] + ".", visits=CUSTOMERS["visits"] + (CUSTOMERS.index >= 12)
    ).iloc[:30]
    test_frame.to_csv(tmp_path / "test.csv", index=False)
    dataset = prepare_table(tmp_path, CLEAN, test_path=f"{tmp_path}/test.csv")
    assert load_split_array(dataset, "y", "test")[:, 1].tolist() == (test_frame["churned"] == "Yes.").tolist()
    assert "Read the test set's label 'No.' as 'No'." in dataset.info.notes
    assert "12 of the 30 test rows also occur in the training data." in dataset.info.notes


def test_target_separable_by_several_categorical_features_is_not_leakage(tmp_path):
    generator = np.random.default_rng(1)
    frame = pd.DataFrame({name: generator.choice(list("pqrs"), 2000) for name in "abcdefg"})
    frame.loc[frame["a"] == "p", "b"] = "q"
    frame["churned"] = np.where((frame["a"] == "p") | (frame["b"] == "p"), "poisonous", "edible")
    assert prepare_table(tmp_path, frame).info.target.classes == ["edible", "poisonous"]


@pytest.mark.slow
def test_imbalanced_multilabel_sweep_ranks_by_balanced_accuracy_and_is_calibrated(tmp_path):
    generator = np.random.default_rng(1)
    x = generator.normal(size=(2000, 3))
    y = x + generator.normal(0, 0.4, x.shape) > 2.2
    np.savez(tmp_path / "t.npz", x=x, y=y)
    store_override = f"store.dir={tmp_path}"
    overrides = ("data=npz", f"data.path={tmp_path}/t.npz", "sweep.trials=2", "optimizer.learning_rate=0.01")
    result = pipeline.sweep(*overrides, store_override, "launcher=inline", quiet=True)
    assert result.metric == "balanced_accuracy"
    assert result.best.metrics["final/test_balanced_accuracy"] > 0.8
    assert not any("trivial" in finding for finding in result.best.findings)
    predictions = pipeline.load_model("best", store_override).predict(x)
    np.testing.assert_allclose(predictions.filter(like="probability").mean(), y.mean(0), atol=0.015)


@pytest.mark.slow
def test_sweep_prints_the_trivial_baseline_warning_and_non_ascii_labels_in_an_ascii_locale(tmp_path, stub_trainer):
    (tmp_path / "été.csv").write_text(CLEAN.replace("Nord", "北"))
    overrides = ("data=table", "data.path=été.csv", "data.target=région", "sweep.trials=2", "launcher=inline")
    result = run_cli_subprocess("sweep", *overrides, cwd=tmp_path, env={"LC_ALL": "C", "PYTHONUTF8": "0"})
    assert "does not beat the trivial baseline" in result.stdout
    assert "北" in result.stdout


def generate_independent_duplicates(generator):
    """Return x, y, a fixed classifier's predictions and its true accuracy. Equal rows have independent labels."""
    positive_rates = generator.uniform(0.1, 0.9, (4, 4, 3))
    x = generator.integers(0, positive_rates.shape, (2000, 3))
    row_rates = positive_rates[*x.T]
    return x, generator.random(2000) < row_rates, row_rates > 0.5, np.maximum(positive_rates, 1 - positive_rates).mean()


def generate_copied_rows(generator):
    """Return x, y, a fixed classifier's predictions and its true accuracy. Each row is copied eight times."""
    x = generator.normal(size=(200, 3)).repeat(8, axis=0)
    predictions = x[:, 0] > 0
    return x, predictions == (generator.random(200) < 0.7).repeat(8), predictions, 0.7


def test_confidence_interval_covers_the_true_accuracy_with_independent_or_copied_duplicates(tmp_path):
    path = tmp_path / "t.npz"
    data = ConfigRequest.from_overrides(["data=npz", "data.folds=1", f"data.path={path}"]).compose_config().data
    coverage_counts = {generate_independent_duplicates: 0, generate_copied_rows: 0}
    for seed in range(20):
        generator = np.random.default_rng(seed)
        for generate_rows in coverage_counts:
            x, y, predictions, true_accuracy = generate_rows(generator)
            np.savez(path, x=x, y=y)
            files = download_data(data.model_copy(update={"split_seed": seed}))
            fitted = fit_preprocessing(read_raw_dataset(files), files.data_config)
            assert fitted.info.duplicates_ungrouped == (generate_rows is generate_independent_duplicates)
            test_indices = fitted.split_indices["test"]
            row_scores = (y == predictions)[test_indices] * 1.0
            lower, upper = compute_confidence_interval(
                "accuracy", row_scores, y[test_indices], None, fitted.group_ids[test_indices]
            )
            coverage_counts[generate_rows] += lower <= true_accuracy <= upper
    assert min(coverage_counts.values()) >= 17, coverage_counts


def write_16_bit_rgb_png(path, pixels):
    """Write `pixels`, of shape (height, width, 3), chunk by chunk, since Pillow cannot write 16-bit RGB."""

    def pack_chunk(chunk_type, body):
        return struct.pack(">I", len(body)) + chunk_type + body + struct.pack(">I", zlib.crc32(chunk_type + body))

    scanlines = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    header = struct.pack(">IIBBBBB", pixels.shape[1], pixels.shape[0], 16, 2, 0, 0, 0)
    chunks = pack_chunk(b"IHDR", header) + pack_chunk(b"IDAT", zlib.compress(scanlines)) + pack_chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)


@pytest.mark.parametrize("max_level", [4095, 65535])
@pytest.mark.parametrize("shape", [(4, 5), (4, 5, 3)])
def test_16_bit_images_keep_their_depth_and_sibling_directories_are_case_sensitive(tmp_path, max_level, shape):
    images = np.random.default_rng(1).integers(0, max_level + 1, (20, *shape)).astype(np.uint16)
    for index, pixels in enumerate(images):
        path = tmp_path / "scans" / "Aa"[index // 10] / f"{index:02}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        write_16_bit_rgb_png(path, pixels) if len(shape) == 3 else Image.fromarray(pixels).save(path)
    _, dataset = prepare_config_and_dataset(tmp_path, "data=images", f"data.path={tmp_path}/scans", "data.scale=pixels")
    assert dataset.info.target.classes == ["A", "a"]
    ((_, actual),) = array_inputs.read_image_chunks(tmp_path / "scans", dataset.info.features)
    np.testing.assert_array_equal(actual, images)
    assert load_split_array(dataset, "x", "train").max() == 1
    assert len(np.unique(load_split_array(dataset, "x", "train"))) > 256
