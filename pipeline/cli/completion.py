"""`densesweep completion`: print a shell completion script."""

from argparse import Namespace

import shtab

from pipeline.cli import build_parsers


def run_command(args: Namespace) -> None:
    root_parser, _ = build_parsers()
    print(shtab.complete(root_parser, args.shell))
