"""The `batchgen` command. Heavy imports wait until a command runs, so help answers at once."""

import sys

from batchgen import Refusal, __version__
from batchgen.packages import check_packages, require

try:
    require("click")  # With an old one, the commands could not even be declared.
except Refusal as refusal:
    print(f"Error: {refusal}", file=sys.stderr)
    sys.exit(refusal.exit_code)

import click

from batchgen.cli import export, generate, measure, output, plan, report, slurm
from batchgen.cli.options import Commands, reporting

# `submit` checks for itself, since its dry run needs no torch.
WITH_MODEL = ("plan", "run", "bench", "tune", "doctor")


@click.group(
    cls=Commands,
    commands=[
        *(plan.plan, generate.run, slurm.submit, slurm.cancel, slurm.progress),
        *(output.status, output.verify, output.retry, report.report, export.export),
        *(measure.bench, measure.tune, measure.doctor),
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__)
@click.pass_context
def main(context: click.Context) -> None:
    """Generate synthetic datasets: Parquet prompts in, Parquet completions out."""
    with reporting():
        check_packages(with_model=context.invoked_subcommand in WITH_MODEL)
