"""Corrupt one stored file at a time, as a power failure would, and check for unchanged results or a clear error.

usage: python -m benchmarks.damage [CASE_COUNT] [SEED]
"""

import argparse
import collections
import itertools
import random
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import pipeline
from pipeline.errors import DensesweepError
from tests.support import assert_sweep_consistent

# Each maps a file's content and a random offset within it to the corrupt content. None deletes the file.
CORRUPTIONS = {
    "emptied": lambda content, _: b"",
    "truncated": lambda content, offset: content[:offset],
    "zeroed": lambda content, offset: (
        content[: offset // 2] + bytes(len(content) // 2) + content[offset // 2 + len(content) // 2 :]
    ),
    "missing": None,
}


def group_files_by_type(store, winner_name):
    """Return the relative paths of the nonempty files in `store`, grouped by their directory's role and their name."""
    paths_by_type = collections.defaultdict(list)
    for path in sorted(store.rglob("*")):
        parts = path.relative_to(store).parts
        if path.is_file() and path.stat().st_size:
            role = parts[2].partition("-")[0] if parts[0] == "records" else parts[0]
            name = "model" if "model" in parts else "*" if parts[0] in ("published", "artifacts") else path.name
            paths_by_type["winner" if winner_name in parts else role, name].append(path.relative_to(store))
    return paths_by_type


def run_corruption_cases(directory, case_count, seed, launcher_override="launcher.workers=1"):
    """Corrupt `case_count` copies of a store in `directory`. Assert that resuming the sweep repairs each.

    Return how often the first command after a corruption gave an unchanged result or an error, and how many
    combinations of file type and corruption there are.
    """
    import mlflow.pyfunc

    generator, data_generator = random.Random(seed), np.random.default_rng(0)
    rows = pd.DataFrame({"a": data_generator.normal(size=400), "tier": data_generator.choice(["x", "y"], 400)})
    rows.assign(late=rows["a"] + data_generator.normal(size=400) > 0).to_csv(directory / "table.csv", index=False)

    def run_sweep(store):
        data_overrides = ["data=table", f"data.path={directory}/table.csv", "data.target=late", "data.folds=2"]
        overrides = ["sweep.trials=4", "train.stop_epoch=6", "model.width=16", launcher_override]
        return pipeline.sweep(*data_overrides, *overrides, f"store.dir={store}", quiet=True)

    intact_store = directory / "intact"
    original_result = run_sweep(intact_store)
    model = pipeline.load_model("best", f"store.dir={intact_store}")
    expected, paths_by_type = model.predict(rows), group_files_by_type(intact_store, model.directory.name)
    combinations = list(itertools.product(paths_by_type, CORRUPTIONS))
    generator.shuffle(combinations)

    def check_predict(store):
        pd.testing.assert_frame_equal(pipeline.load_model("best", f"store.dir={store}").predict(rows), expected)

    def check_export(store):
        export_path = pipeline.export("best", f"store.dir={store}", to=store / f"export-{generator.random()}")
        pd.testing.assert_frame_equal(mlflow.pyfunc.load_model(export_path).predict(rows), expected)

    def check_rerun(store):
        assert pipeline.rerun("best", f"store.dir={store}", launcher_override, quiet=True).identical

    def check_resume(store):
        result = run_sweep(store)
        assert (result.sweep, result.best.number) == (original_result.sweep, original_result.best.number)
        actual_trials, expected_trials = (sweep.trials.drop(columns="run_id") for sweep in (result, original_result))
        pd.testing.assert_frame_equal(actual_trials, expected_trials)
        assert_sweep_consistent(store, {"trials": result.counts, "run_id": result.run_id}, 4)

    outcome_counts = collections.Counter()
    for case_index, (file_type, corruption) in zip(range(case_count), itertools.cycle(combinations)):
        store = shutil.copytree(intact_store, directory / f"case-{case_index}")
        path = store / generator.choice(paths_by_type[file_type])
        if corrupt_content := CORRUPTIONS[corruption]:
            path.write_bytes(corrupt_content(path.read_bytes(), generator.randrange(1, path.stat().st_size)))
        else:
            path.unlink()
        try:
            check_command = generator.choice([check_predict, check_predict, check_export, check_export, check_rerun])
            try:
                check_command(store)
                outcome_counts["unchanged"] += 1
            except DensesweepError as error:
                assert str(store) in str(error), "the error must name the corrupt file"
                outcome_counts["error"] += 1
            check_resume(store)  # the sweep's command repairs whatever caused an error
            check_predict(store)
        except BaseException as error:
            error.add_note(f"with {path} {corruption}")
            raise
        shutil.rmtree(store)
    return dict(outcome_counts), len(combinations)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("case_count", type=int, nargs="?", default=200)
    parser.add_argument("seed", type=int, nargs="?", default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        counts, combination_count = run_corruption_cases(
            Path(temporary_directory), arguments.case_count, arguments.seed
        )
    print(
        f"{arguments.case_count} cases from {combination_count} combinations of file type and corruption, "
        f"all repaired. Outcomes before the repair: {counts}"
    )
