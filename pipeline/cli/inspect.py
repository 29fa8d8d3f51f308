"""`densesweep inspect`: show how a data set is parsed and split, without training."""

from argparse import Namespace

from pipeline.cli.output import print_lines
from pipeline.config.compose import ConfigRequest
from pipeline.config.search_space import compose_sweep


def run_command(args: Namespace) -> None:
    request = ConfigRequest.from_overrides(args.overrides, args.config_dir, args.config)
    data_config = (compose_sweep(request)[0] if request.overrides.sweeps else request.compose_config()).data

    from pipeline.data.overview import format_data_overview
    from pipeline.stages.download import download_data
    from pipeline.stages.prepare import fit_preprocessing, read_raw_dataset

    # Data leakage is reported in the overview, so it must not raise an error here.
    if data_config.name == "table":
        data_config = data_config.model_copy(update={"allow_leak": True})
    files = download_data(data_config)
    print_lines(format_data_overview(fit_preprocessing(read_raw_dataset(files), files.data_config).info, verbose=True))
