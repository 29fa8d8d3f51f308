"""`densesweep delete`: delete a sweep or a single run, after confirmation."""

import sys
from argparse import Namespace

from pipeline.cli.output import print_lines
from pipeline.config.compose import ConfigRequest
from pipeline.orchestration.run_lookup import find_record
from pipeline.orchestration.session import open_session
from pipeline.system.machine import format_bytes
from pipeline.workflows.delete import delete_run


def run_command(args: Namespace) -> None:
    def confirm_deletion(description: str) -> bool:
        if args.yes:
            return True
        print_lines(description)
        return sys.stdin.isatty() and input("Delete it? [y/N] ").strip().lower() in ("y", "yes")

    with open_session(ConfigRequest.from_overrides(args.overrides).compose_store_config()) as session:
        record = find_record(session, args.run)
        freed_bytes, notes = delete_run(session, record, confirm_deletion)
    print_lines(f"Deleted {record.name}, and freed {format_bytes(freed_bytes)}.", *notes)
