"""`densesweep ui`: serve the MLflow UI for a store, and open it on a sweep's trials."""

import html
import os
import sys
import tempfile
import webbrowser
from argparse import Namespace
from pathlib import Path

from pipeline.cli.output import print_lines
from pipeline.config.compose import ConfigRequest
from pipeline.errors import DensesweepError
from pipeline.orchestration.run_lookup import find_sweep, list_sweeps
from pipeline.orchestration.session import Session, open_session
from pipeline.store.record_types import Record, RunKey
from pipeline.tracking.tracker import Tracker
from pipeline.tracking.ui_process import serve_ui


def run_command(args: Namespace) -> None:
    with (
        open_session(ConfigRequest.from_overrides(args.overrides).compose_store_config()) as session,
        tempfile.TemporaryDirectory() as temporary_directory,
    ):
        session.check_database()
        store = session.store
        sweep = find_sweep(session, args.run) if args.run else next(reversed(list_sweeps(store)), None)
        if not store.is_writable:
            session.display.log_message(f"{store.root} is read-only, so changes made in the UI are not saved.")
            tracking_target = session.tracking_target.create_writable_mirror(Path(temporary_directory))
            session = Session(tracking_target, Tracker(tracking_target, session.display.log_message), session.display)
        tracking_target = session.tracking_target
        if not tracking_target.external_uri:  # the store's runs may so far have been logged only to an external server
            for parent_id in store.records.list_parent_ids():
                if not tracking_target.database_path.exists() or not tracking_target.read_sync_state(RunKey(parent_id)):
                    session.tracker.schedule_sync(parent_id)
        if sweep:
            session.tracker.schedule_sync(sweep.parent_id)
        session.tracker.get_client()
        if tracking_target.is_server:
            _open_links(session, f"{tracking_target.redacted_uri}/", sweep, args)
            return
        with serve_ui(tracking_target, args.port) as (base_url, process):
            _open_links(session, base_url, sweep, args, Path(temporary_directory))
            session.display.log_message("Ctrl-C stops the server.")
            raise DensesweepError(f"MLflow's server exited with code {process.wait()}.")


def _open_links(
    session: Session, base_url: str, sweep: Record | None, args: Namespace, private_directory: Path | None = None
) -> None:
    """Print the UI's links for `sweep`, or for all experiments if it is None, and open the first in a browser.

    Pass `private_directory` if `base_url` contains an access token: the browser then opens a redirect page there.
    """
    from pipeline.search.ranking import Ranking
    from pipeline.tracking.saved_views import WORKFLOW_TYPE_QUERY, build_ui_links

    links = {"Experiments": f"#/experiments?{WORKFLOW_TYPE_QUERY}"}
    if sweep and session.tracker.is_deleted_in_mlflow(sweep.parent_id):
        session.display.log_message(f"{sweep.name} was deleted in MLflow. Running its command again restores it.")
    elif sweep:
        links = build_ui_links(Ranking.from_store(session.store, sweep.parent_id), session.tracking_target)
    print_lines(*(f"{name + ':':<10}{base_url}{link}" for name, link in links.items()))
    sys.stdout.flush()
    # Without a display, `webbrowser` would take over the terminal with a text browser.
    has_display = {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"} & os.environ.keys()
    if not args.no_browser and sys.stdout.isatty() and has_display:
        url = base_url + next(iter(links.values()))
        if private_directory:  # all users can read the browser's command line, so it must not contain the token
            page_path = private_directory / "open.html"
            page_path.write_text(f'<meta http-equiv="refresh" content="0; url={html.escape(url)}">', encoding="utf-8")
            url = page_path.as_uri()
        webbrowser.open(url)
