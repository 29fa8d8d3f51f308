"""ONNX conversion on demand. It takes longer than a short trial, so only winners and runs in use are converted."""

import os
from contextlib import closing
from pathlib import Path

from pipeline.config.schema import LocalLauncherConfig, RuntimeConfig
from pipeline.errors import DensesweepError
from pipeline.execution.job import Job
from pipeline.execution.launchers.local import LocalLauncher
from pipeline.execution.launchers.protocol import LaunchContext
from pipeline.orchestration.job_scheduler import JobScheduler
from pipeline.orchestration.session import Session
from pipeline.serving.predictor import ONNX_DIRECTORY, ONNX_ERROR_FILENAME
from pipeline.serving.stored_code import MODEL_SOURCE_FILENAME
from pipeline.store.conversion_status import should_convert_to_onnx
from pipeline.store.record_types import RunRecord
from pipeline.system.files import remove_path


def ensure_onnx_model(
    session: Session, record: RunRecord, trust_code: bool, scheduler: JobScheduler | None = None
) -> None:
    """Convert the model of `record` to ONNX unless that is done. If it cannot be, log why; it then needs TensorFlow.

    The workers of `scheduler` are reused unless they are remote jobs, since they have imported TensorFlow already.
    Otherwise a new worker converts it, so that this process does not import TensorFlow.
    """
    run_directory, failure_reason = session.store.paths.get_run_directory(record.key), ""
    onnx_directory = run_directory / ONNX_DIRECTORY
    if should_convert_to_onnx(run_directory):
        if not os.access(run_directory, os.W_OK):
            failure_reason = "the store cannot be written"
        elif (run_directory / MODEL_SOURCE_FILENAME).exists() and not trust_code:
            remove_path(onnx_directory)
            failure_reason = "converting it would run its custom code, which needs --trust-code"
        elif scheduler and not scheduler.launcher.is_remote:
            scheduler.launcher.run_job(_build_conversion_job(session, record, scheduler.config.runtime), lambda: False)
        else:
            remove_path(onnx_directory)
            runtime = record.config.runtime.model_copy(update={"device": "cpu"})
            # A run of densesweep 0.2 did not store the local modules that its model imports.
            context = LaunchContext(runtime, [Path.cwd()])
            try:
                with closing(LocalLauncher(LocalLauncherConfig(name="local", workers=1, gpus=0), context)) as launcher:
                    launcher.run_job(_build_conversion_job(session, record, runtime), lambda: False)
            except DensesweepError as error:
                failure_reason = str(error).strip().rpartition("\n")[2]
    if not failure_reason and (onnx_directory / ONNX_ERROR_FILENAME).exists():
        failure_reason = (onnx_directory / ONNX_ERROR_FILENAME).read_text("utf-8")
    if failure_reason:
        session.display.log_message(f"This model needs TensorFlow, since it has no ONNX version: {failure_reason}")


def _build_conversion_job(session: Session, record: RunRecord, runtime: RuntimeConfig) -> Job:
    return Job(
        store_directory=session.store.root,
        parent_id=record.parent_id,
        runtime=runtime,
        conversion_keys=[record.key],
        max_worker_count=1,
    )
