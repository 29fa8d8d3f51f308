"""The `train` command: one run with fixed hyperparameters."""

from pipeline.config.compose import ConfigRequest
from pipeline.errors import DensesweepError
from pipeline.orchestration.results import RunResult
from pipeline.orchestration.session import open_session
from pipeline.orchestration.single_run import build_run_result, schedule_single_run


def train_single_run(request: ConfigRequest, quiet: bool) -> RunResult:
    """Train or resume the run that `request` configures. Raises DensesweepError if it fails or diverges."""
    config = request.compose_config()
    with open_session(config.store, quiet, create_missing=True) as session:
        record = schedule_single_run(session, config, request)
        if record.state == "diverged":
            learning_rate = record.config.optimizer.learning_rate
            raise DensesweepError(
                f"Training diverged in epoch {record.epochs}. Try optimizer.learning_rate={learning_rate / 10:.2g}."
            )
        return build_run_result(session, record)
