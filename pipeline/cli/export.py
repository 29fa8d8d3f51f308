"""`densesweep export`: write a run as an MLflow model, or register it."""

from argparse import Namespace

from pipeline.api import export
from pipeline.cli.output import print_json, print_lines


def run_command(args: Namespace) -> None:
    model_uri = export(args.run, *args.overrides, to=args.to, register=args.register, trust_code=args.trust_code)
    print_json(model_uri=model_uri) if args.json else print_lines(model_uri)
