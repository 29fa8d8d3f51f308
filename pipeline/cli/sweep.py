"""`densesweep sweep`: run a hyperparameter search, and print its summary."""

from argparse import Namespace

from pipeline.api import sweep
from pipeline.cli.output import format_score_table, format_table, print_json, print_lines, shorten_run_id
from pipeline.config.compose import ConfigRequest, to_redacted_yaml
from pipeline.config.search_space import compose_sweep
from pipeline.evaluation.metric_keys import format_score_key
from pipeline.evaluation.metrics import format_score
from pipeline.orchestration.results import SweepResult
from pipeline.store.record_types import format_state_counts
from pipeline.system.imports import hide_modules


def run_command(args: Namespace) -> None:
    if args.cfg:
        config, _ = compose_sweep(ConfigRequest.from_overrides(args.overrides, args.config_dir, args.config))
        print(to_redacted_yaml(config), end="")
        return
    with hide_modules("sklearn"):  # Optuna would import it for an importance evaluator that the report does not use
        result = sweep(*args.overrides, config=args.config, config_dir=args.config_dir)
    if args.json:
        print_json(
            sweep=result.sweep,
            run_id=result.run_id,
            epochs=result.epochs,
            report=result.report,
            config=result.config,
            trials=result.counts,
            best={name: getattr(result.best, name) for name in ("run_id", "params", "metrics", "model_uri")},
        )
    else:
        print_lines(*format_sweep_summary(result))


def format_sweep_summary(result: SweepResult) -> list[str]:
    """Return the lines that show a sweep's top trials, its winner's scores and findings, and follow-up commands."""
    return [
        "",
        f"Sweep {result.sweep}: {format_state_counts(result.counts)}; {result.epochs:,} epochs.",
        "",
        "Top five:" if result.over_seeds is None else "Top five configurations, by their mean over the seeds:",
        _format_top_trials(result),
        "",
        _describe_winner(result),
        format_score_table(result.best.metrics),
        *result.best.findings,
        "",
        *([result.confirmation.verdict, ""] if result.confirmation else []),
        *(f"{label + ':':<20}{line}" for label, line in {"Report": result.report, **result.commands}.items()),
    ]


def _format_top_trials(result: SweepResult) -> str:
    """Return a table of the top trials. If seeds are swept, each score is a mean with its standard deviation."""
    metric, score_key = result.metric, format_score_key("val", result.metric)
    top_trials, keys = result.trials.loc[result.top], result.hyperparameter_names
    trials_by_number = top_trials.astype(object).where(top_trials.notna(), "").to_dict("index")
    rows: list[list[object]] = [["trial", f"val {metric}", *(key.rpartition(".")[2] for key in keys), "run"]]
    for rank, (number, trial) in enumerate(trials_by_number.items()):
        score_text = format_score(metric, trial[score_key])
        if result.over_seeds is not None:
            statistics, seed_count = result.over_seeds.iloc[rank], result.over_seeds["count"].max()
            score_text = format_score(metric, statistics[f"{score_key}_mean"])
            if statistics["count"] < seed_count:
                score_text += f" on only {statistics['count']:.0f} seed(s)"
            elif seed_count > 1:
                score_text += f" ± {format_score(metric, statistics[f'{score_key}_std'])}"
        rows.append([number, score_text, *(trial[key] for key in keys), shorten_run_id(trial["run_id"])])
    return format_table(rows)


def _describe_winner(result: SweepResult) -> str:
    """Return the heading of the winner's scores. For an ensemble, the best single trial's scores precede it."""
    if not result.ensemble:
        suffix = "" if result.over_seeds is None else ", the first seed of the best configuration"
        return f"The winner is trial {result.best.number}{suffix}:"
    trial_metrics = result.trials.loc[[result.best.number]].to_dict("records")[0]
    members = ", ".join(f"{number} ({weight:.0%})" for number, weight in result.ensemble.items())
    return (
        f"The best trial is {result.best.number}:\n{format_score_table(trial_metrics)}\n\n"
        f"The winner is an ensemble of trials {members}:"
    )
