"""The `rows` command: each row's split and held-out prediction, so that another tool can be scored on the same rows."""

import numpy as np
import pandas as pd

from pipeline.errors import InputError
from pipeline.evaluation.result import OUTPUTS_FILENAME
from pipeline.orchestration.run_lookup import find_complete_run
from pipeline.orchestration.session import Session
from pipeline.run import load_data
from pipeline.search.fitted_preprocessing import load_run_preprocessing
from pipeline.serving.predictor import Predictor
from pipeline.stages.download import download_data
from pipeline.stages.prepare import read_raw_dataset


def build_row_table(session: Session, run: str, data_paths: dict[str, str]) -> pd.DataFrame:
    """Return the file index, split, fold and prediction of each row that `run` used, in file order.

    Predictions are out-of-fold under cross-validation, and missing for rows that were only trained on.
    `data_paths` overrides `path` and `test_path` if the data has moved.
    """
    record = find_complete_run(session, run)
    run_directory = session.store.paths.get_run_directory(record.key)
    preprocessing = load_run_preprocessing(session.store, record)
    if not (run_directory / OUTPUTS_FILENAME).exists():
        raise InputError(
            f"{run} stored no predictions: it has over ten million, or is from densesweep 0.1 and needs a rerun."
        )
    data_config = record.config.data.model_copy(update=data_paths)
    prepared = load_data(data_config, session.store, preprocessing, session.display.log_message)
    source = read_raw_dataset(download_data(prepared.data_config), preprocessing)
    dataset, target = prepared.dataset, Predictor(run_directory).target
    has_folds = dataset.info.fold_count > 1
    split_tables = []
    with np.load(run_directory / OUTPUTS_FILENAME) as outputs:
        for split, row_indices in dataset.splits.items():
            # Under cross-validation, the split "val" lists the training rows.
            if not len(row_indices) or (split == "train" and has_folds):
                continue
            split_table = pd.DataFrame({"split": split}, index=row_indices)
            if split == "val" and has_folds:
                split_table = split_table.assign(split="train", fold=pd.array(dataset.load_fold_indices(), "Int64"))
            if split != "train":
                predictions = target.decode_outputs(outputs[split]).set_axis(row_indices)
                # A nullable type, or integer labels would become floats beside the rows that have no prediction.
                nullable_types = dict.fromkeys(predictions.select_dtypes("integer"), "Int64")
                split_table = split_table.join(predictions.astype(nullable_types))
            split_tables.append(split_table)
    table = pd.concat(split_tables).sort_index()
    table.insert(0, "row", source.get_file_row_indices()[table.index])
    return table.reset_index(drop=True)
