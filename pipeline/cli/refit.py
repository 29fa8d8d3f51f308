"""`densesweep refit`: retrain a run on all rows, including the test rows."""

from argparse import Namespace

from pipeline.api import refit
from pipeline.cli.output import print_json, print_lines
from pipeline.cli.train import build_json_fields, format_run_summary


def run_command(args: Namespace) -> None:
    result = refit(args.run, *args.overrides, config_dir=args.config_dir, trust_code=args.trust_code)
    print_json(**build_json_fields(result)) if args.json else print_lines(*format_run_summary(result))
