"""The `batchgen` command. Heavy imports wait until a command runs, so help answers at once."""

import click

from batchgen.cli.bench import bench
from batchgen.cli.cancel import cancel
from batchgen.cli.doctor import doctor
from batchgen.cli.export import export
from batchgen.cli.plan import plan
from batchgen.cli.report import report
from batchgen.cli.retry import retry
from batchgen.cli.run import run
from batchgen.cli.status import progress, status
from batchgen.cli.submit import submit
from batchgen.cli.tune import tune
from batchgen.cli.verify import verify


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
