"""The `predict` command: batch inference with a trained run."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.config.compose import ConfigRequest
from pipeline.config.schema import TableDataConfig
from pipeline.errors import InputError
from pipeline.orchestration.run_lookup import find_complete_run
from pipeline.orchestration.session import TRUST_CODE_HINT, open_session

if TYPE_CHECKING:
    import pandas as pd

    from pipeline.serving.predictor import Predictor

_MAX_CHUNK_OUTPUTS = 4_000_000  # rows times outputs
_DIALECT_PREFIXES = tuple(
    f"data.{key}=" for key in ("encoding", "separator", "header", "sheet", "decimal", "day_first")
)


def load_predictor(run: str, request: ConfigRequest, trust_code: bool) -> Predictor:
    """Return the model of `run`, converted to ONNX if possible. A custom model needs `trust_code`."""
    with open_session(request.compose_store_config()) as session:
        record = find_complete_run(session, run)

        from pipeline.orchestration.onnx_export import ensure_onnx_model
        from pipeline.serving.predictor import Predictor
        from pipeline.serving.stored_code import MODEL_SOURCE_FILENAME

        run_directory = session.store.paths.get_run_directory(record.key)
        source_path = run_directory / MODEL_SOURCE_FILENAME
        if source_path.exists() and not trust_code:  # the file is executed whether or not the config names it
            raise InputError(f"This run includes custom code, {source_path}. {TRUST_CODE_HINT}")
        ensure_onnx_model(session, record, trust_code)
        return Predictor(run_directory)


def predict_file(
    run: str,
    path: Path,
    *overrides: str,
    log_message: Callable[[str], None],
    array: str | None = None,
    trust_code: bool = False,
    keep: Sequence[str] = (),
    interval: float | None = None,
    use_label_spellings: bool = True,
) -> Iterator[pd.DataFrame]:
    """Yield the predictions of `run` for the table, arrays or images in `path`, in chunks of rows.

    `overrides` set the store and the table's dialect, such as `data.separator`. `array` selects an array of an .npz
    file. The input columns in `keep` are copied before the predictions. `interval` is the coverage of a prediction
    interval. Labels are spelled as in the training file if `use_label_spellings`, and otherwise keep their type.
    `log_message` receives warnings about values unlike those in training.
    """
    import pandas as pd

    from pipeline.data.readers import array_inputs, image_files, table_inputs
    from pipeline.serving.table import TableFeatures

    dialect_overrides = [override for override in overrides if override.startswith(_DIALECT_PREFIXES)]
    store_overrides = [override for override in overrides if override not in dialect_overrides]
    predictor = load_predictor(run, ConfigRequest.from_overrides(store_overrides), trust_code)
    features, target, path = predictor.features, predictor.target, path.expanduser()
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if isinstance(features, TableFeatures):
        dialect = ConfigRequest.from_overrides(["data=table", *dialect_overrides]).compose_config().data
        assert isinstance(dialect, TableDataConfig)
        chunks = table_inputs.read_table_chunks(path, features, target.columns, dialect, log_message, keep)
        for rows, passthrough in chunks:
            for start, predictions in _predict_in_chunks(predictor, rows, interval):
                if target.class_spellings and use_label_spellings:
                    spellings = dict(zip(target.classes, target.output_names, strict=True))
                    predictions["prediction"] = predictions["prediction"].map(spellings)
                if duplicate_names := set(passthrough) & set(predictions):
                    raise InputError(
                        f"--keep {duplicate_names.pop()}: the predictions have a column of that name. Rename yours."
                    )
                passthrough_rows = passthrough[start : start + len(predictions)].reset_index(drop=True)
                yield pd.concat([passthrough_rows, predictions], axis=1)
    elif keep:
        raise InputError("--keep copies a table's columns to the output, and this model takes arrays or images.")
    elif path.is_dir() or image_files.is_image_file(path):
        for filenames, pixels in array_inputs.read_image_chunks(path, features, log_message):
            yield predictor.predict_parsed(pixels, interval).assign(file=filenames)
    else:
        row_offset = 0
        for rows in array_inputs.read_array_chunks(path, features, array, log_message):
            try:
                yield from (predictions for _, predictions in _predict_in_chunks(predictor, rows, interval))
            except InputError as error:
                location = f"{path}, counting from row {row_offset}" if row_offset else path
                raise InputError(f"{location}: {error}") from None
            row_offset += len(rows)


def _predict_in_chunks(predictor: Predictor, rows: Any, interval: float | None) -> Iterator[tuple[int, pd.DataFrame]]:
    """Yield the start index and the predictions of each chunk of `rows`, and one empty chunk if there are no rows.

    With thousands of classes, the predictions take far more memory than the rows do.
    """
    chunk_size = max(1, _MAX_CHUNK_OUTPUTS // len(predictor.target.output_names))
    for start in range(0, max(1, len(rows)), chunk_size):
        yield start, predictor.predict_parsed(rows[start : start + chunk_size], interval)
