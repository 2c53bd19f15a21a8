"""The `plan` command."""

from pathlib import Path
from typing import Any

import click

from batchgen.cli.options import given_pipeline, gpu_option, job_options, reporting
from batchgen.cluster.gpus import GPUS
from batchgen.errors import Refusal
from batchgen.settings.declaration import COUNT


@click.command()
@click.option(
    "--site",
    help="As for `submit`. It gives the GPU, the GPUs a node and the billing.",
)
@gpu_option
@click.option("--gpus-per-node", type=COUNT, metavar="N", help="Default: the site's.")
@click.option(
    "--bench",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="The output of `batchgen bench --json`, for measured GPU hours and the output size.",
)
@click.option(
    "--show", type=click.IntRange(0), default=3, show_default=True, help="Prompts to print."
)
@job_options
def plan(site: str | None, gpu: str | None, bench: Path | None, show: int, **flags: Any) -> None:
    """Check a job and estimate its cost. No weights are loaded, and the output is not touched."""
    from batchgen.cluster.sites import Site, load_site
    from batchgen.measure.cost import Hardware
    from batchgen.measure.plan import plan_job
    from batchgen.measure.plan_stages import plan_pipeline
    from batchgen.runtime.run import build_job

    with reporting():
        profile = Site() if site is None else load_site(site)
        gpus_per_node = flags["gpus_per_node"] or profile.gpus_per_node
        hardware = Hardware(GPUS.get(gpu or profile.gpu), profile, gpus_per_node)
        if (pipeline := given_pipeline()) is None:
            paragraphs = plan_job(build_job(flags), hardware, bench, show)
        elif bench is None:
            paragraphs = plan_pipeline(pipeline, hardware, show)
        else:
            raise Refusal("--bench measures one job, and stages differ in speed. Leave it out.")
        for paragraph in paragraphs:
            click.echo(f"{paragraph}\n")
