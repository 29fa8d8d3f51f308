"""`densesweep train`: train one network."""

from argparse import Namespace

from pipeline.api import train
from pipeline.cli.output import format_score_table, print_json, print_lines
from pipeline.config.compose import ConfigRequest, to_redacted_yaml
from pipeline.orchestration.results import RunResult


def run_command(args: Namespace) -> None:
    if args.cfg:
        request = ConfigRequest.from_overrides(args.overrides, args.config_dir, args.config)
        print(to_redacted_yaml(request.compose_config()), end="")
        return
    result = train(*args.overrides, config=args.config, config_dir=args.config_dir)
    if args.json:
        print_json(**build_json_fields(result))
    else:
        print_lines(*format_run_summary(result), "", f"Rerun it: {result.rerun_command}")


def build_json_fields(result: RunResult) -> dict[str, object]:
    """Return the fields that --json prints for a single run."""
    return {name: getattr(result, name) for name in ("run_id", "epochs", "weights_sha256", "metrics")}


def format_run_summary(result: RunResult) -> list[str]:
    """Return the lines that show a run's state, scores, findings and directory."""
    heading = f"Run {result.run_id}: {result.state} after {result.epochs} epoch{'s' * (result.epochs != 1)}"
    return [heading, format_score_table(result.metrics), "", *result.findings, f"Plots and model: {result.folder}"]
