"""Deleting MLflow's copies of files that a run no longer has. Uploading a directory again never removes a file."""

from pathlib import Path

from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository


def delete_stale_artifacts(directory: Path, artifact_uri: str, tracking_uri: str) -> None:
    """Delete each artifact below `artifact_uri`/`directory.name` that the local `directory` does not contain."""
    # MlflowClient has no method that deletes an artifact.
    repository = get_artifact_repository(artifact_uri, tracking_uri=tracking_uri)
    pending_paths = [directory.name]
    while pending_paths:
        for artifact in repository.list_artifacts(pending_paths.pop()):
            if not (directory.parent / artifact.path).exists():
                repository.delete_artifacts(artifact.path)
            elif artifact.is_dir:
                pending_paths.append(artifact.path)
