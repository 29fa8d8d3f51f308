"""`densesweep plot`: save all of a run's plots as PNG, PDF and SVG."""

from argparse import Namespace

from pipeline.cli.output import print_json, print_lines
from pipeline.config.compose import ConfigRequest
from pipeline.errors import InputError
from pipeline.orchestration.repair import repair_corrupt_runs
from pipeline.orchestration.run_lookup import find_run
from pipeline.orchestration.session import open_session
from pipeline.stages.plot import plot_run, save_vector_plots


def run_command(args: Namespace) -> None:
    with open_session(ConfigRequest.from_overrides(args.overrides).compose_store_config()) as session:
        record = find_run(session, args.run)
        if not record.is_finished or not record.epochs:
            raise InputError(f"The run {args.run} is {record.state} and has nothing to plot.")
        repair_corrupt_runs(session, [record])
        run_directory = session.store.paths.get_run_directory(record.key)
        png_paths = plot_run(record, run_directory, all_plots=True)
        vector_paths = save_vector_plots(record, run_directory)
        session.tracker.schedule_sync(record.parent_id)
        session.tracker.flush()
    if args.json:
        print_json(pictures=png_paths, for_print=vector_paths, findings=record.findings)
    else:
        print_lines(*record.findings, *map(str, sorted([*png_paths, *vector_paths])))
