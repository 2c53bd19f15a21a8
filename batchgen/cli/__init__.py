"""The `batchgen` command. Heavy imports wait until a command runs, so help answers at once."""

import click

from batchgen.cli import generate, measure, output, slurm


@click.group(
    commands=[
        *(generate.plan, generate.run, slurm.submit, slurm.cancel, slurm.progress),
        *(output.status, output.verify, output.retry, output.report, output.export),
        *(measure.bench, measure.tune, measure.doctor),
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="batchgen")
def main() -> None:
    """Generate synthetic datasets: Parquet prompts in, Parquet completions out."""
