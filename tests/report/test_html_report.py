"""The HTML report of a sweep, and the commands that add to it."""

import html
import shlex
from pathlib import Path

import numpy as np
import pytest

from pipeline.data.dataset import Dataset
from pipeline.report.html_report import write_report
from pipeline.search.ranking import Ranking
from pipeline.store.paths import build_baseline_key
from pipeline.store.store import Store
from pipeline.system.escaping import escape_markdown, escape_spreadsheet_cell, format_command
from tests.support import assert_sweep_consistent, create_mlflow_client, load_split_array, load_trial_records, run_cli

MAX_REPORT_BYTES = 2_000_000


def load_pruned_trial(store_directory):
    return next(trial for trial in load_trial_records(store_directory) if trial.state == "pruned")


def test_user_text_is_escaped_for_spreadsheets_markdown_and_shell():
    for cell in ("=1+1", "@x", "+a", "-2+3"):
        assert escape_spreadsheet_cell(cell) == f"'{cell}"
    for cell in ("-1", "-", "a=b"):
        assert escape_spreadsheet_cell(cell) == cell
    assert escape_markdown("<b>[a](b)\n# c") == r"\<b\>\[a\]\(b\) \# c"
    assert shlex.split(format_command("ui", "$(x); 'y' <z>"))[1:] == ["ui", "$(x); 'y' <z>"]


def test_report_is_self_contained_and_summarizes_test_score_and_baselines(completed_sweep):
    result = completed_sweep.result.json
    page = Path(result["report"]).read_text()
    assert len(page.encode()) < MAX_REPORT_BYTES
    assert "http" not in page.replace("data:image", "").partition("base64")[0]
    summary = page.partition('id="verdict"')[2].partition("</section>")[0]
    test_accuracy = result["best"]["metrics"]["final/test_accuracy"]
    for expected in (f"{test_accuracy:.2%}", "95% confidence interval", "Linear baseline", "10.03%"):
        assert expected in summary


def test_linear_baseline_matches_logistic_regression(completed_sweep):
    from sklearn.linear_model import LogisticRegression

    store = Store(completed_sweep.store)
    dataset = Dataset.from_directory(store.paths.list_prepared_directories()[0])
    x, y, x_test, y_test = (load_split_array(dataset, name, split) for split in ("train", "test") for name in "xy")
    expected = LogisticRegression().fit(x.reshape(-1, 64), y.argmax(1)).score(x_test.reshape(-1, 64), y_test.argmax(1))
    baseline = store.records.load(build_baseline_key(store.records.list_parent_ids()[0]))
    assert baseline.get_score("test", "accuracy") > expected - 0.01


def test_confirm_retrains_on_new_seeds_and_splits_and_updates_report(stub_sweep, copied_stub_store):
    arguments = ("confirm", "best", "--top=2", "--repeats=6", "--json", "launcher=inline")
    result = run_cli(*arguments, store=copied_stub_store).json
    store = Store(copied_stub_store)
    ranking = Ranking.from_store(store, store.records.list_parent_ids()[0])
    winner_runs = [run for run in ranking.finalist_runs.values() if run.trial_key == ranking.best_trial.key]
    assert len({run.config.seed for run in winner_runs} - {0}) == 6
    assert [run.config.data.fold for run in winner_runs] == [4, 5, 6, 7, 8, 9]  # folds 1 to 3 are reserved
    winner = next(finalist for finalist in result["finalists"] if finalist["trial"] == result["winner"])
    assert winner["mean"] == pytest.approx(np.mean([run.get_score("val", "loss") for run in winner_runs]))
    assert winner["interval"][0] < winner["mean"] < winner["interval"][1]
    assert 'id="finalists"' in Path(result["report"]).read_text()
    assert_sweep_consistent(copied_stub_store, stub_sweep.result.json, 12)


def test_plot_command_draws_and_logs_plots_of_pruned_trial(copied_stub_store):
    trial = load_pruned_trial(copied_stub_store)
    paths = run_cli("plot", trial.key, "--json", store=copied_stub_store).json["pictures"]
    assert [Path(path).name for path in paths] == ["curves.png", "confusion.png", "mistakes.png", "layers.png"]
    run_id = run_cli("list", "best", "--json", store=copied_stub_store).json["runs"][trial.number]["run_id"]
    artifacts = create_mlflow_client(copied_stub_store).list_artifacts(run_id)
    assert "confusion.png" in {artifact.path for artifact in artifacts}


@pytest.mark.slow
def test_list_and_report_include_trials_beyond_mlflow_page_size(copied_stub_store):
    store, trial = Store(copied_stub_store), load_pruned_trial(copied_stub_store)
    trial.checksums = {}  # the copies have no files, and would be retrained to restore any that have a checksum
    for number in range(12, 1010):
        store.records.save(trial.model_copy(update={"key": f"{trial.parent_id}/trial-{number:05}", "number": number}))
    assert sum(run_cli("list", "--json", store=copied_stub_store).json["sweeps"][0]["trials"].values()) == 1010
    # The report command would spend a minute on logging the synthetic trials to MLflow.
    page = write_report(Ranking.from_store(store, trial.parent_id), format_command, str).read_text()
    assert page.partition("<tbody>")[2].count("<tr") == 1010
    assert len(page.encode()) < MAX_REPORT_BYTES


def test_leakage_warning_appears_in_report_summary(tmp_path, store, stub_trainer):
    x = np.random.default_rng(0).normal(size=(200, 3))
    np.savez(tmp_path / "leak.npz", x=x, y=x[:, 2])
    overrides = ("data=npz", f"data.path={tmp_path}/leak.npz", "data.folds=1", "sweep.trials=1", "train.stop_epoch=1")
    page = Path(run_cli("sweep", *overrides, "launcher=inline", "--json", store=store).json["report"]).read_text()
    (warning,) = Dataset.from_directory(Store(store).paths.list_prepared_directories()[0]).info.leak_warnings
    assert "feature 2" in warning
    assert warning in html.unescape(page.partition("<h2")[0])
