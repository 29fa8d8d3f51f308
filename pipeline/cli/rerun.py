"""`densesweep rerun`: reproduce a run or a sweep, and compare the results with the original's."""

from argparse import Namespace

from pipeline.api import rerun
from pipeline.cli.output import print_json, print_lines
from pipeline.cli.sweep import format_sweep_summary
from pipeline.cli.train import build_json_fields, format_run_summary


def run_command(args: Namespace) -> int:
    """Return exit code 1 if the results differ from the original's although only locations were overridden."""
    result = rerun(args.run, *args.overrides, config_dir=args.config_dir, trust_code=args.trust_code)
    lines = format_sweep_summary(result.sweep) if result.sweep else format_run_summary(result)
    if args.json:
        sweep_fields = {"sweep": result.sweep.sweep, "trials": result.sweep.counts} if result.sweep else {}
        comparison_fields = {name: getattr(result, name) for name in ("identical", "differences", "changes")}
        print_json(**build_json_fields(result), **comparison_fields, **sweep_fields)
    elif result.identical:
        matched = f"{len(result.sweep.trials)} trials, the same winner" if result.sweep else "curves"
        print_lines(*lines, "", f"identical: the same {matched} and the same weights ({result.weights_sha256})")
    else:
        heading = "A new run, linked to the original:" if result.overridden else "different:"
        changes = result.changes or [
            "nothing in the libraries, the hardware or the code; was the logged config or record edited?"
        ]
        print_lines(
            *lines,
            "",
            heading,
            *(f"  {line}" for line in result.differences),
            "What changed:",
            *(f"  {line}" for line in changes),
        )
    return 0 if result.identical or result.overridden else 1
