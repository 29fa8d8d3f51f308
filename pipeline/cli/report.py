"""`densesweep report`: write a sweep's HTML report."""

from argparse import Namespace

from pipeline.cli.output import print_json, print_lines
from pipeline.config.compose import ConfigRequest
from pipeline.orchestration.repair import repair_corrupt_runs
from pipeline.orchestration.run_lookup import find_sweep
from pipeline.orchestration.session import open_session
from pipeline.orchestration.sweep_winner import write_sweep_report
from pipeline.search.ranking import Ranking


def run_command(args: Namespace) -> None:
    with open_session(ConfigRequest.from_overrides(args.overrides).compose_store_config()) as session:
        parent_id = find_sweep(session, args.run).parent_id
        store = session.store
        repair_corrupt_runs(session, store.records.load_trials(parent_id))
        path = write_sweep_report(session, Ranking.from_store(store, parent_id))
        session.tracker.schedule_sync(parent_id)
        session.tracker.flush()
    print_json(report=path) if args.json else print_lines(str(path))
