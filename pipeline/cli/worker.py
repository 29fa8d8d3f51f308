"""`densesweep worker`: join a running sweep."""

from argparse import Namespace

from pipeline.config.compose import ConfigRequest
from pipeline.workflows.worker import run_sweep_worker


def run_command(args: Namespace) -> None:
    run_sweep_worker(args.run, ConfigRequest.from_overrides(args.overrides, args.config_dir), args.trust_code)
