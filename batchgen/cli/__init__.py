"""The `batchgen` command. Heavy imports wait until a command runs, so help answers at once."""

import click

from batchgen.cli.generate import plan, run
from batchgen.cli.measure import bench, doctor, tune
from batchgen.cli.output import export, progress, report, retry, status, verify
from batchgen.cli.slurm import cancel, submit


@click.group(
    commands=[
        plan,
        run,
        submit,
        status,
        cancel,
        verify,
        retry,
        report,
        export,
        bench,
        tune,
        doctor,
        progress,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="batchgen")
def main() -> None:
    """Generate synthetic datasets: Parquet prompts in, Parquet completions out."""
