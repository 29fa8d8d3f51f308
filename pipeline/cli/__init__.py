"""The `densesweep` command line. Each subcommand is a module with `run_command(args)`, imported only when called."""

import argparse
import importlib
import os
import signal
import sys
import traceback
from typing import Any, NamedTuple, NoReturn

from pipeline.errors import get_user_message, redact_credentials, suggest_name
from pipeline.system.escaping import replace_control_characters
from pipeline.system.imports import raise_gc_threshold


class _Command(NamedTuple):
    """The definition of one subcommand."""

    description: str
    positionals: str = ""  # keys of _POSITIONALS, separated by spaces
    options: str = ""  # keys of _OPTIONS, separated by spaces


_COMMANDS = {
    "sweep": _Command(
        "run a hyperparameter search; repeating the command resumes it", options="json cfg config config-dir"
    ),
    "train": _Command("train one network", options="json cfg config config-dir"),
    "inspect": _Command("show how a data set is parsed and split, without training", options="config config-dir"),
    "rerun": _Command(
        "reproduce a run, or a whole sweep from its sweep.yaml, and compare the results",
        "run",
        "json config-dir trust-code",
    ),
    "confirm": _Command(
        "retrain a sweep's top trials on new seeds and, unless data.time is set, new splits",
        "run",
        "json top repeats config-dir trust-code",
    ),
    "refit": _Command("retrain a run on all rows, including the test rows", "run", "json config-dir trust-code"),
    "rows": _Command("print each row's split, fold and held-out prediction as CSV", "run", "to-file"),
    "predict": _Command(
        "print predictions for raw rows or images as CSV", "run file", "keep interval to-file array trust-code"
    ),
    "export": _Command("write a run as an MLflow model, or register it", "run", "json to register trust-code"),
    "report": _Command("write a sweep's HTML report", "run", "json"),
    "plot": _Command("save all of a run's plots as PNG, PDF and SVG", "run", "json"),
    "list": _Command("list the sweeps and runs in a store, or one sweep's trials", "[run]", "json"),
    "trials": _Command("print a sweep's trials as CSV", "run", "over-seeds"),
    "ui": _Command("open the MLflow UI on a sweep's trials", "[run]", "port no-browser"),
    "worker": _Command("join a running sweep", "run", "config-dir trust-code"),
    "cancel": _Command("stop a running sweep and its cluster jobs", "run"),
    "delete": _Command("delete a sweep or a single run from the store and from MLflow", "run", "yes"),
    "clean": _Command("remove cached arrays, and copies of data that no run uses"),
    "check-gpu": _Command("check that GPU training is reproducible and agrees with the CPU, and measure its speed"),
    "completion": _Command("print a shell completion script", "shell"),
}
_RESUMABLE_COMMANDS = ("sweep", "train", "rerun", "refit", "confirm", "worker")
_RUN_HELP = "a run id or its prefix, a sweep's name, or best (the latest sweep)"
_POSITIONALS: dict[str, dict[str, Any]] = {
    "run": {"help": _RUN_HELP},
    "[run]": {"help": _RUN_HELP, "nargs": "?"},
    "file": {"help": "a table, .npy, .npz, image or directory of images"},
    "shell": {"choices": ["bash", "zsh", "tcsh", "fish"]},
}
# The key "to-file" is a second definition of the option --to.
_OPTIONS: dict[str, dict[str, Any]] = {
    "json": {"action": "store_true", "help": "print the result as one JSON object"},
    "cfg": {"action": "store_true", "help": "print the composed config and exit"},
    "config": {"metavar": "FILE", "help": "a YAML config file; key=value overrides take precedence over it"},
    "over-seeds": {
        "action": "store_true",
        "help": "print one row per configuration, with the mean and standard deviation over its seeds",
    },
    "config-dir": {"metavar": "DIR", "help": "a directory with your own config groups and model code"},
    "trust-code": {"action": "store_true", "help": "allow running the custom code that the run's config names"},
    "top": {"type": int, "default": 5, "help": "the number of top trials to retrain (default: 5)"},
    "repeats": {"type": int, "default": 5, "help": "the number of runs per trial (default: 5)"},
    "array": {"metavar": "NAME", "help": "the array to read from an .npz file (default: x, else x_test)"},
    "to": {"metavar": "DIR", "help": "a new directory for the model"},
    "to-file": {"metavar": "FILE", "help": "write to a .csv or .parquet file, atomically, instead of stdout"},
    "keep": {
        "action": "append",
        "default": [],
        "metavar": "COLUMN",
        "help": "copy this input column to the output; may be repeated",
    },
    "interval": {
        "type": float,
        "metavar": "P",
        "help": "for regression, add a prediction interval with coverage P, such as 0.9",
    },
    "register": {"metavar": "NAME", "help": "register the model under this name in MLflow's model registry"},
    "yes": {"action": "store_true", "help": "do not ask for confirmation"},
    "port": {"type": int, "default": 5000, "help": "the port to try first (default: 5000)"},
    "no-browser": {"action": "store_true", "help": "print the links without opening a browser"},
}


class _RedactingParser(argparse.ArgumentParser):
    """A parser that redacts credentials from its error messages, which quote the arguments."""

    def error(self, message: str) -> NoReturn:
        super().error(redact_credentials(message))


def build_parsers() -> tuple[_RedactingParser, dict[str, _RedactingParser]]:
    """Return the root parser, and each subcommand's parser by name."""
    root_parser = _RedactingParser(
        "densesweep",
        color=sys.stderr.isatty(),  # argparse checks only stdout, and would color errors that are redirected to a file
        usage="densesweep COMMAND [key=value ...]",
        description="Tune a fully connected network, and trust the result.",
        epilog="`densesweep sweep --cfg` shows every config key. Each command has its own --help.",
    )
    root_parser.add_argument("--version", action="store_true", help="print the version and exit")
    subparsers = root_parser.add_subparsers(title="commands", metavar="COMMAND", prog="densesweep")
    for name, command in _COMMANDS.items():
        parser = subparsers.add_parser(name, help=command.description, description=command.description)
        for positional in command.positionals.split():
            parser.add_argument(positional.strip("[]"), **_POSITIONALS[positional])
        parser.add_argument(
            "overrides", nargs="*", metavar="key=value", help="config overrides, such as store.dir=runs"
        )
        for option in command.options.split():
            parser.add_argument(f"--{option.removesuffix('-file')}", **_OPTIONS[option])
    return root_parser, subparsers.choices


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    """Parse `argv`, which excludes the program name. Raise SystemExit after --help, --version or a usage error."""
    root_parser, command_parsers = build_parsers()
    if not argv or argv[0] in ("-h", "--help"):
        root_parser.parse_args(["--help"])
    if argv[0] == "--version":
        from importlib.metadata import version

        print(f"densesweep {version('densesweep')}")
        root_parser.exit()
    if argv[0] not in command_parsers:
        root_parser.error(f"there is no command {argv[0]}.{suggest_name(argv[0], command_parsers)}")

    parser = command_parsers[argv[0]]
    args = parser.parse_intermixed_args(argv[1:], argparse.Namespace(command=argv[0]))
    if sum(argument.partition("=")[0] == "--config" for argument in argv) > 1:
        parser.error("--config takes one file")
    # If the run is omitted, argparse assigns the first override to it.
    if (getattr(args, "run", None) or "").startswith(("store.", "launcher=", "launcher.")) and "=" in args.run:
        if args.command == "delete":
            parser.error("name the sweep or run to delete")
        args.overrides = [args.run, *args.overrides]
        args.run = None if "[run]" in _COMMANDS[args.command].positionals else "best"
    return args


def main() -> NoReturn:
    """Run the command in `sys.argv`, and exit the process with its exit code."""
    if sys.getfilesystemencoding() == "ascii":  # restart in UTF-8 mode, or non-ASCII names could not be used
        os.execve(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]], os.environ | {"PYTHONUTF8": "1"})
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.default_int_handler)
    exit_code = execute_command(parse_arguments(sys.argv[1:]))

    from pipeline.execution.launchers.supervisor_process import stop_idle_supervisor

    stop_idle_supervisor()  # waits for it to exit, so that its CPU time counts as this command's
    # All files are closed. Skip the interpreter's teardown, which would take up to a second.
    sys.stderr.flush()
    os._exit(exit_code)


def execute_command(args: argparse.Namespace) -> int:
    """Run the subcommand `args.command`, print any error to stderr, and return the exit code."""
    try:
        with raise_gc_threshold():
            module = importlib.import_module(f"pipeline.cli.{args.command.replace('-', '_')}")
            exit_code = module.run_command(args) or 0
        sys.stdout.flush()
    except KeyboardInterrupt:
        exit_code = 130
        if args.command in _RESUMABLE_COMMANDS:
            suffix = " The cluster jobs keep running." if _selects_remote_launcher(args.overrides) else ""
            print(
                f"\nInterrupted. All finished work is saved: run the same command again to resume.{suffix}",
                file=sys.stderr,
            )
    except BrokenPipeError:
        exit_code = 0
    except Exception as error:
        message = get_user_message(error)
        print(
            f"error: {replace_control_characters(message)}" if message else redact_credentials(traceback.format_exc()),
            file=sys.stderr,
        )
        exit_code = getattr(error, "exit_status", 1)
    return exit_code


def _selects_remote_launcher(overrides: list[str]) -> bool:
    """Return whether `overrides` selects a launcher whose jobs run on other hosts."""
    names = [override.removeprefix("launcher=") for override in overrides if override.startswith("launcher=")]
    if not names:
        return False

    from pipeline.execution.launchers.registry import is_remote_launcher

    return is_remote_launcher(names[-1])
