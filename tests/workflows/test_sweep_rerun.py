"""Rerunning a whole sweep from its sweep.yaml."""

import shutil

import pytest
import yaml

import pipeline
from pipeline.errors import InputError
from tests.support import SWEEP_ARGUMENTS, USER_CONF_DIRECTORY, create_mlflow_client, load_trial_records, run_cli

pytestmark = pytest.mark.slow


def test_sweep_extended_by_three_workers_reproduces_on_one_worker_in_another_store(copied_stub_store, tmp_path):
    result = run_cli(*SWEEP_ARGUMENTS, "sweep.trials=22", "launcher.workers=3", "--json", store=copied_stub_store).json
    assert [trial.window for trial in load_trial_records(copied_stub_store)] == [1] * 12 + [11] * 10
    manifest_path = shutil.copy(result["config"], tmp_path)
    shutil.rmtree(copied_stub_store)
    stdout = run_cli("rerun", manifest_path, "launcher=inline", store=tmp_path / "other").stdout
    assert "identical: the same 22 trials" in stdout


def test_sweep_rerun_replays_failures_lists_differences_and_links_to_the_original(store, tmp_path):
    overrides = ["model._target_=user_models.build_faulty", "model.fault=none", "train.stop_epoch=2", "data.folds=1"]
    location, options = (f"store.dir={store}", "launcher=inline"), {"config_dir": USER_CONF_DIRECTORY, "quiet": True}
    original = pipeline.sweep(*overrides, "sweep.trials=3", *location, **options)
    with pytest.raises(InputError, match="--trust-code"):
        pipeline.rerun(original.config, *location, **options)
    with pytest.raises(InputError, match="does not take seed"):
        pipeline.rerun(original.config, *location, "seed=1", trust_code=True, **options)

    manifest, (failed_number, edited_number) = yaml.safe_load(original.config.read_text()), original.top[1:]
    manifest["trials"][failed_number]["state"] = "failed"  # as after a timeout, which would not recur
    manifest["trials"][edited_number]["epochs"] = 9
    (tmp_path / "sweep.yaml").write_text(yaml.safe_dump(manifest))
    rerun = pipeline.rerun(tmp_path / "sweep.yaml", *location, trust_code=True, **options)
    assert rerun.differences == [f"in trial {edited_number}, epochs was 9 and is 2"]
    assert rerun.sweep.trials.loc[failed_number, "state"] == "failed"
    assert create_mlflow_client(store).get_run(rerun.sweep.run_id).data.tags["rerun_of"] == original.run_id
