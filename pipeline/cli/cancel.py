"""`densesweep cancel`: stop a running sweep and its cluster jobs."""

from argparse import Namespace

from pipeline.cli.output import print_lines
from pipeline.config.compose import ConfigRequest
from pipeline.orchestration.run_lookup import find_record
from pipeline.orchestration.session import open_session
from pipeline.workflows.cancel import cancel_run


def run_command(args: Namespace) -> None:
    with open_session(ConfigRequest.from_overrides(args.overrides).compose_store_config()) as session:
        record = find_record(session, args.run)
        was_running, job_count = cancel_run(session.store, record.parent_id)
    if job_count:
        print_lines(f"Cancelled {job_count} cluster job(s) of {record.name}. Finished work is saved.")
    elif was_running:
        print_lines(f"Stopped {record.name}. Finished work is saved.")
    else:
        print_lines(f"{record.name} is not running.")
