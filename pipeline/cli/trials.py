"""`densesweep trials`: print a sweep's trials as CSV."""

import csv
import sys
from argparse import Namespace

from pipeline.config.compose import ConfigRequest
from pipeline.orchestration.run_lookup import find_sweep
from pipeline.orchestration.session import open_session
from pipeline.search import result_tables
from pipeline.search.ranking import Ranking
from pipeline.system.escaping import escape_spreadsheet_cell


def run_command(args: Namespace) -> None:
    with open_session(ConfigRequest.from_overrides(args.overrides).compose_store_config()) as session:
        ranking = Ranking.from_store(session.store, find_sweep(session, args.run).parent_id)
        if args.over_seeds:
            table = result_tables.build_replicate_table(ranking)
        else:
            table = result_tables.build_trial_table(ranking, session.tracking_target.get_run_id).reset_index()
    rows = table.astype(object).where(table.notna(), "").to_numpy().tolist()
    csv.writer(sys.stdout, lineterminator="\n").writerows(
        map(escape_spreadsheet_cell, row) for row in [table.columns, *rows]
    )
