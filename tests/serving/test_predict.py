"""`predict`, `load_model` and `export`, for arrays, tables and images."""

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import pipeline
from pipeline.data.readers.builtin_datasets import load_bundled_dataset
from pipeline.errors import InputError
from pipeline.workflows.predict import predict_file
from tests.serving.support import build_json_request, collect_predictions, parse_stdout_csv, serve_model
from tests.support import USER_CONF_DIRECTORY, create_mlflow_client, require_shared_file, run_cli

DIGITS = load_bundled_dataset("digits")


def test_predict_and_logged_model_reproduce_test_accuracy_in_moved_store(
    completed_sweep, copied_store, tmp_path, monkeypatch
):
    best = completed_sweep.result.json["best"]
    np.savez_compressed(tmp_path / "digits.npz", **DIGITS)
    result = run_cli("predict", "best", tmp_path / "digits.npz", store=copied_store)
    assert result.stderr == ""
    predictions = parse_stdout_csv(result)
    assert list(predictions) == ["prediction", *(f"probability_{digit}" for digit in range(10))]
    assert (predictions["prediction"] == DIGITS["y_test"]).mean() == best["metrics"]["final/test_accuracy"]

    assert pipeline.export(best["run_id"], f"store.dir={copied_store}", register="digits") == "models:/digits/1"
    client = create_mlflow_client(copied_store)
    assert client.get_run(best["run_id"]).info.artifact_uri.startswith(copied_store.as_uri())
    monkeypatch.setenv("MLFLOW_TRACKING_URI", client.tracking_uri)
    for model_uri in (best["model_uri"], "models:/digits/1"):
        model = mlflow.pyfunc.load_model(model_uri)
        pd.testing.assert_frame_equal(model.predict(DIGITS["x_test"]), predictions, check_dtype=False, atol=1e-6)
    assert model.input_example.shape == (1, 8, 8)


def test_model_accepts_any_numeric_dtype_and_flattened_rows(completed_sweep):
    model, images = pipeline.load_model("best", f"store.dir={completed_sweep.store}"), DIGITS["x_test"]
    expected = model.predict(images)
    for x in (images.astype(float), images.reshape(-1, 64).tolist(), images[..., None]):
        pd.testing.assert_frame_equal(model.predict(x), expected)
    with pytest.raises(InputError, match="index 1 "):
        model.predict(np.array([np.zeros(64), np.full(64, np.nan)]))


def test_shape_error_names_file_and_both_shapes(completed_sweep, tmp_path):
    np.save(path := tmp_path / "wrong.npy", np.zeros((5, 28, 28)))
    chunks = predict_file("best", path, f"store.dir={completed_sweep.store}", log_message=print)
    with pytest.raises(InputError, match=r"wrong\.npy.*28, 28\).*8, 8\)"):
        next(chunks)  # nothing is output before the error


def test_source_file_among_artifacts_requires_trust_code(copied_store):
    (pipeline.load_model("best", f"store.dir={copied_store}").directory / "model_source.py").write_text("")
    with pytest.raises(InputError, match="--trust-code"):
        pipeline.load_model("best", f"store.dir={copied_store}")


def test_export_refuses_existing_directory(completed_sweep, tmp_path):
    (tmp_path / "existing.txt").write_text("content")
    with pytest.raises(InputError, match=r"exists already|already exists"):
        pipeline.export("best", f"store.dir={completed_sweep.store}", to=tmp_path)


@pytest.mark.slow
def test_model_without_onnx_conversion_is_exported_with_tensorflow(store, tmp_path):
    overrides = ("model._target_=user_models.unconvertible", "data.folds=1", "train.stop_epoch=1", "launcher=inline")
    run = pipeline.train(*overrides, f"store.dir={store}", config_dir=USER_CONF_DIRECTORY, quiet=True)
    result = run_cli("export", run.run_id, "--trust-code", "--to", tmp_path / "model", store=store)
    assert "needs TensorFlow" in result.stderr
    assert "tensorflow==" in (tmp_path / "model/requirements.txt").read_text()
    model = pipeline.load_model(run.run_id, f"store.dir={store}", trust_code=True)
    assert len(model.predict(np.zeros((2, 8, 8)))) == 2


@pytest.mark.slow
def test_logged_accuracy_predict_and_served_model_agree_on_raw_mnist(store, tmp_path):
    path = require_shared_file("mnist.npz")
    overrides = ("data=mnist", f"data.path={path}", "model.width=32", "train.stop_epoch=1", "launcher=inline")
    run = pipeline.train(*overrides, f"store.dir={store}", quiet=True)
    mnist, predictions = np.load(path), collect_predictions(run.run_id, path, store)
    assert (predictions["prediction"] == mnist["y_test"]).mean() == run.metrics["final/test_accuracy"]
    model_uri = pipeline.export(run.run_id, f"store.dir={store}", to=tmp_path / "model")
    with serve_model(model_uri, tmp_path) as post_request:
        served_predictions = post_request(json={"inputs": mnist["x_test"].tolist()})
    pd.testing.assert_frame_equal(served_predictions, predictions, check_dtype=False, atol=1e-5)


@pytest.mark.slow
def test_table_model_accepts_raw_rows_in_python_command_line_and_server(stub_trainer, store, tmp_path):
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "Price (USD)": generator.normal(50, 9, 300).round(2),
            "visits": generator.integers(0, 9, 300),
            "tier": generator.choice(["Basic", "Pro"], 300),
            "joined": pd.Timestamp("2023-01-01") + pd.to_timedelta(generator.integers(0, 700, 300), "D"),
        }
    )
    frame["joined"] = frame["joined"].dt.strftime("%d/%m/%Y")
    frame["label"] = np.where(frame["Price (USD)"] + generator.normal(0, 3, 300) > 50, "=1+1", 'Yes, "sure"')
    frame.to_csv(tmp_path / "sales.csv", index=False)
    overrides = ("data=table", f"data.path={tmp_path}/sales.csv", "data.target=label", "optimizer.learning_rate=0.003")
    run = pipeline.train(*overrides, "launcher=inline", f"store.dir={store}", quiet=True)

    rows = frame.drop(columns="label").iloc[:40, ::-1].assign(extra="x").astype({"visits": float})
    rows.loc[0, "tier"], rows.loc[1, "visits"] = "Unseen", np.nan
    rows.loc[2, "joined"], rows.loc[3, "tier"] = None, None
    expected = pipeline.load_model(run.run_id, f"store.dir={store}").predict(rows)
    assert (expected["prediction"] == frame["label"][:40]).mean() > 0.8

    rows.rename(columns=str.upper).to_csv(path := tmp_path / "new.csv", index=False, sep=";", decimal=",")
    printed = parse_stdout_csv(run_cli("predict", run.run_id, path, store=store))
    pd.testing.assert_frame_equal(printed, expected.replace("=1+1", "'=1+1"), check_dtype=False, atol=1e-6)
    rows.drop(columns="tier").to_csv(path, index=False)
    with pytest.raises(InputError, match="no column tier"):
        collect_predictions(run.run_id, path, store)

    model_uri = pipeline.export(run.run_id, f"store.dir={store}", to=tmp_path / "model")
    with serve_model(model_uri, tmp_path) as post_request:
        bodies = {"text/csv": rows.to_csv(index=False), "application/json": build_json_request(rows)}
        for content_type, body in bodies.items():
            predictions = post_request(data=body, headers={"Content-Type": content_type})
            pd.testing.assert_frame_equal(predictions, expected, check_dtype=False, atol=1e-6)
        with pytest.raises(ValueError, match=r"^400 .*row 0, column visits: 'far' is not a number"):
            post_request(data=rows.assign(visits="far").to_csv(index=False), headers={"Content-Type": "text/csv"})


def test_image_directory_gets_one_prediction_per_file(stub_trainer, store, tmp_path):
    for index, (image, label) in enumerate(zip(DIGITS["x_test"], DIGITS["y_test"], strict=True)):
        (tmp_path / f"images/digit {label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray((15 * image).astype(np.uint8)).save(tmp_path / f"images/digit {label}/{index}.png")
    overrides = ("data=images", f"data.path={tmp_path}/images", "optimizer.learning_rate=0.003", "launcher=inline")
    run = pipeline.train(*overrides, f"store.dir={store}", quiet=True)
    predictions = collect_predictions(run.run_id, tmp_path / "images", store)
    assert len(predictions) == 359
    assert (predictions["prediction"] == predictions["file"].str.partition("/")[0]).mean() > 0.9
