"""`densesweep confirm`: retrain a sweep's top trials on new seeds and splits, and compare them."""

from argparse import Namespace

from pipeline.api import confirm
from pipeline.cli.output import format_table, print_json, print_lines
from pipeline.evaluation.metrics import format_score


def run_command(args: Namespace) -> None:
    result = confirm(
        args.run,
        *args.overrides,
        top=args.top,
        repeats=args.repeats,
        config_dir=args.config_dir,
        trust_code=args.trust_code,
    )
    confirmation = result.confirmation
    assert confirmation
    if args.json:
        finalists = [
            {
                "trial": finalist.trial.number,
                "params": finalist.trial.params,
                "scores": finalist.scores,
                "mean": finalist.mean,
                "interval": [finalist.mean - finalist.margin, finalist.mean + finalist.margin],
            }
            for finalist in confirmation.finalists
        ]
        print_json(
            sweep=result.sweep,
            metric=confirmation.metric,
            winner=result.best.number,
            lead_is_real=confirmation.lead_is_real,
            varied=confirmation.varied,
            finalists=finalists,
            report=result.report,
        )
        return

    rows = [
        [
            finalist.trial.name_without_seed,
            format_score(confirmation.metric, finalist.mean),
            f"± {format_score(confirmation.metric, finalist.margin)}",
        ]
        for finalist in confirmation.finalists
    ]
    print_lines(
        "",
        format_table([["trial", f"mean val {confirmation.metric}", "95% confidence interval"], *rows]),
        "",
        confirmation.verdict,
        f"Report: {result.report}",
    )
