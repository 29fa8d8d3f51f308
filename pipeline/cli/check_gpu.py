"""`densesweep check-gpu`: check that GPU training is reproducible and agrees with the CPU, and measure its speed."""

from argparse import Namespace

from pipeline.cli.output import format_table, print_lines
from pipeline.config.compose import ConfigRequest
from pipeline.orchestration.progress import ProgressDisplay
from pipeline.system.gpus import get_driver_version, list_visible_gpus
from pipeline.workflows.check_gpu import LOSS_TOLERANCE, DeviceComparison, GpuCheckResult, check_gpu


def run_command(args: Namespace) -> int:
    """Return exit code 1 if any network failed its check."""
    result = check_gpu(ConfigRequest.from_overrides(args.overrides), ProgressDisplay().log_message)
    failed_names = [comparison.model_name for comparison in result.comparisons if not comparison.has_passed]
    heading = ["network", "rerun", "validation loss", "on the CPU", f"within {LOSS_TOLERANCE:.0%}"]
    speeds = result.epochs_per_second
    print_lines(
        *_describe_machine(result),
        "",
        format_table([heading, *map(_format_row, result.comparisons)]),
        *(f"{comparison.model_name}: {comparison.error}" for comparison in result.comparisons if comparison.error),
        "",
        format_table([["workers", *speeds], ["epochs per second", *speeds.values()]])
        if speeds
        else "Speed was not measured.",
        "",
        f"FAILED: {', '.join(failed_names)}." if failed_names else f"Passed on the {result.device.upper()}.",
    )
    return int(bool(failed_names))


def _describe_machine(result: GpuCheckResult) -> list[str]:
    """Return lines with the library versions, the CPU and the GPU."""
    versions = ", ".join(
        f"{name} {result.environment[name]}" for name in ("densesweep", "tensorflow", "keras", "python")
    )
    gpu_description = "not used: this check ran on the CPU"
    if result.device == "gpu":
        gpu = list_visible_gpus()[0]
        major, minor = gpu.compute_capability
        gpu_description = f"{gpu.name}, compute capability {major}.{minor}, driver {get_driver_version()}"
    return [versions, f"CPU: {result.environment['cpu']}", f"GPU: {gpu_description}"]


def _format_row(comparison: DeviceComparison) -> list[object]:
    if comparison.error:
        return [comparison.model_name, "failed", "", "", ""]
    rerun_status = "identical" if comparison.is_reproducible else "DIFFERS"
    return [
        comparison.model_name,
        rerun_status,
        *comparison.validation_losses,
        "yes" if comparison.is_within_tolerance else "NO",
    ]
