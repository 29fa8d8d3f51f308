"""The `export` command: a trained run as an MLflow model, in a directory or in the model registry."""

from pathlib import Path

from pipeline.config.compose import ConfigRequest
from pipeline.errors import DensesweepError, InputError
from pipeline.orchestration.run_lookup import find_complete_run
from pipeline.orchestration.session import Session, open_session
from pipeline.store.paths import MLFLOW_MODEL_DIRECTORY
from pipeline.store.record_types import RunRecord


def export_model(
    run: str, request: ConfigRequest, output_path: str | Path | None, registered_name: str | None, trust_code: bool
) -> str:
    """Write the model of `run` to the directory `output_path`, or register it as `registered_name`. Return its URI.

    Raises InputError unless exactly one of the two is given, or if the directory is not empty.
    """
    if (output_path is None) == (registered_name is None):
        raise InputError("Give either --to DIRECTORY or --register NAME.")
    output_directory = Path(output_path or "").expanduser().resolve()
    if output_path is not None and output_directory.exists() and not _is_empty_directory(output_directory):
        raise InputError(f"{output_directory} exists already. Name a new or empty directory.")
    with open_session(request.compose_store_config()) as session:
        record = find_complete_run(session, run)

        from pipeline.orchestration.onnx_export import ensure_onnx_model
        from pipeline.tracking.model_package import write_model_package

        ensure_onnx_model(session, record, trust_code)
        if registered_name is not None:
            return _register_model(session, run, record, registered_name)
        write_model_package(session.store.paths.get_run_directory(record.key), output_directory)
        return str(output_directory)


def _is_empty_directory(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())


def _register_model(session: Session, run: str, record: RunRecord, registered_name: str) -> str:
    """Sync the model of `record` to MLflow, add it as a version of `registered_name`, and return its `models:/` URI."""
    from mlflow.exceptions import MlflowException

    from pipeline.tracking.model_package import ensure_model_package
    from pipeline.tracking.stale_artifacts import delete_stale_artifacts

    tracking_target = session.tracking_target
    session.store.require_writable()
    model_directory = ensure_model_package(session.store.paths.get_run_directory(record.key))
    session.tracker.schedule_sync(record.parent_id)
    client, run_id = session.tracker.get_client(), tracking_target.get_run_id(record.key)
    if session.tracker.is_deleted_in_mlflow(record.parent_id):
        raise InputError(f"{run} was deleted in MLflow. Run its command again to restore it, or use --to.")
    try:
        artifact_uri = client.get_run(run_id).info.artifact_uri
        delete_stale_artifacts(model_directory, artifact_uri, tracking_target.uri)
        try:
            client.create_registered_model(registered_name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        model_version = client.create_model_version(registered_name, f"{artifact_uri}/{MLFLOW_MODEL_DIRECTORY}", run_id)
    except (MlflowException, OSError) as error:
        message = f"MLflow did not register {registered_name}: {error}"
        raise DensesweepError(tracking_target.redact_credentials(message)) from None
    return f"models:/{registered_name}/{model_version.version}"
