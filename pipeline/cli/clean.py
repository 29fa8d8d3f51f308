"""`densesweep clean`: remove cached arrays and unused data from a store."""

from argparse import Namespace

from pipeline.cli.output import print_lines
from pipeline.config.compose import ConfigRequest
from pipeline.orchestration.session import open_session
from pipeline.system.machine import format_bytes
from pipeline.workflows.clean import clean_store


def run_command(args: Namespace) -> None:
    with open_session(ConfigRequest.from_overrides(args.overrides).compose_store_config()) as session:
        freed_bytes, notes = clean_store(session)
    print_lines(
        *notes,
        f"Freed {format_bytes(freed_bytes)} of prepared arrays, unused inputs and temporary files. "
        "Arrays are rebuilt when needed.",
    )
