"""`densesweep rows`: write each row's split, fold and held-out prediction."""

from argparse import Namespace

from pipeline.cli.table_writer import write_table_chunks
from pipeline.config.compose import ConfigRequest
from pipeline.orchestration.session import open_session
from pipeline.workflows.rows import build_row_table


def run_command(args: Namespace) -> None:
    request = ConfigRequest.from_overrides(args.overrides)
    request.require_key_prefixes("store.", "data.path", "data.test_path")
    overrides = request.overrides.literals
    paths = {key.removeprefix("data."): path for key, path in overrides.items() if key.startswith("data.")}
    with open_session(request.compose_store_config(strict=False)) as session:
        write_table_chunks([build_row_table(session, args.run, paths)], args.to)
