"""The commands for a chain of Slurm jobs: `submit`, `cancel` and the hidden `progress`."""

import logging
import os
import re
import shlex
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from batchgen.cli.options import given_pipeline, gpu_option, job_options, output_argument, reporting
from batchgen.cluster import commands
from batchgen.cluster.commands import minutes
from batchgen.cluster.environment import unwanted_variables
from batchgen.cluster.gpus import GPUS, Gpu
from batchgen.errors import Refusal
from batchgen.packages import check_packages
from batchgen.settings import Job, Safeguards
from batchgen.settings.declaration import COUNT

if TYPE_CHECKING:
    from batchgen.cluster.script import Allocation, Work
    from batchgen.pipeline.check import Placement
    from batchgen.pipeline.definition import Pipeline

log = logging.getLogger(__name__)


USUAL_GPUS_PER_NODE = 8
NAME = r"[\w.,+@/:-]+"


def name(text: str) -> str:
    if not re.fullmatch(NAME, text):
        raise ValueError(f"{text!r} has characters that a name in Slurm can't have.")
    return text


@click.command()
@click.option(
    "--site", required=True, help="generic, lumi, frontier, setonix, or a profile's path."
)
@click.option("--nodes", type=COUNT, required=True, metavar="N", help="Nodes for each job.")
@click.option("--time", type=minutes, required=True, metavar="T", help="Each job's time limit.")
@click.option("--account", type=name, help="The project to bill. Default: $SBATCH_ACCOUNT.")
@click.option("--partition", type=name, help="Default: $SBATCH_PARTITION, or the site's.")
@click.option("--gpus-per-node", type=COUNT, metavar="N", help="Default: all of a node's.")
@gpu_option
@click.option("--container", metavar="IMAGE", help="Default: the one that this command runs in.")
@click.option("--bind", multiple=True, metavar="PATH", help="More to mount in the container.")
@click.option(
    "--setup",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A shell file that each job sources first.",
)
@click.option("--dry-run", is_flag=True, help="Print the batch script, and warn of faults.")
@job_options
@click.pass_context
def submit(context: click.Context, /, dry_run: bool, **flags: Any) -> None:
    """Queue a chain of Slurm jobs that ends when the output is complete."""
    from batchgen.cluster.script import Work, chain_folder, render_script
    from batchgen.runtime.run import build_job

    with reporting():
        pipeline = given_pipeline()
        named = context.get_parameter_source("model") != ParameterSource.DEFAULT
        if not (all(stage.names_model for stage in pipeline.stages) if pipeline else named):
            raise click.UsageError("submit has no default model. Name one with --model.")
        if pipeline and pipeline.export and pipeline.export.push_to_hub:
            raise Refusal(
                "A chain runs offline, so its `export` can't have `push-to-hub`. Push with "
                "`batchgen export` once it is complete."
            )
        work = pipeline.work if pipeline else Work.of(build_job(flags))
        allocation = _allocate(flags, work.group_sizes, ask_slurm=not dry_run)
        gpu = GPUS.get(flags["gpu"] or allocation.site.gpu)

        def place(job: Job) -> tuple[int, Gpu | None]:
            return allocation.tasks // job.speed.tensor_parallel_size, gpu

        if dry_run:
            # As bytes, since click would strip escape sequences from text.
            click.echo(render_script(work, allocation, fetched=False), nl=False)
        for doubt in allocation.doubts():
            log.warning("Warning: %s", doubt)
        if dry_run:
            _check(work, pipeline, allocation, place)
            return
        check_packages(with_model=True)
        if (begun := _begin(work, pipeline, place)) is None:
            click.echo(f"{work.output} is complete, so nothing was queued.", err=True)
            return
        script = chain_folder(work.output) / "chain.sh"
        script.parent.mkdir(exist_ok=True)
        script.write_bytes(render_script(begun, allocation, fetched=True))
        _queue(begun, allocation, script)


def _allocate(flags: dict[str, Any], group_sizes: set[int], ask_slurm: bool) -> "Allocation":
    """Each value from its flag, else from the environment, else from the site's profile."""
    from batchgen.cluster.script import Allocation, enclosing_container
    from batchgen.cluster.sites import load_site

    site = load_site(flags["site"])
    account = flags["account"] or _name_in("SBATCH_ACCOUNT")
    partition = flags["partition"] or _name_in("SBATCH_PARTITION") or site.partition
    if site.needs_account and not account:
        raise Refusal(f"--site {flags['site']} needs --account.")
    gpus = flags["gpus_per_node"] or site.gpus_per_node
    if gpus is None and ask_slurm and commands.has_slurm():
        gpus = commands.gpus_per_node(partition)
    if gpus is None:
        log.warning("Assuming --gpus-per-node %d", gpus := USUAL_GPUS_PER_NODE)
    for ranks in sorted(group_sizes):
        if gpus % ranks:
            raise Refusal(
                f"-tp {ranks} must divide a node's {gpus} GPUs: a group stays on one node."
            )
        if ranks > 1 and not site.node_srun:
            raise Refusal(f"-tp {ranks} needs `node-srun` in the profile {flags['site']}.")
    return Allocation(
        site=site,
        nodes=flags["nodes"],
        gpus_per_node=gpus,
        minutes=flags["time"],
        account=account,
        partition=partition,
        container=flags["container"] or enclosing_container(),
        binds=flags["bind"],
        setup=flags["setup"],
    )


def _name_in(variable: str) -> str | None:
    """A value that a header can't hold is left for sbatch to read."""
    value = os.environ.get(variable, "")
    return value if re.fullmatch(NAME, value) else None


def _check(
    work: "Work", pipeline: "Pipeline | None", allocation: "Allocation", place: "Placement"
) -> None:
    """Warn of what would go wrong with a dry run's script."""
    from batchgen.cluster.script import rival_variables
    from batchgen.runtime.dry_run import warn_of_refusals

    if unwanted := unwanted_variables(os.environ, rival_variables(work, allocation)):
        log.warning(
            "Warning: variables here could override the script in its first job. Start it with: %s",
            shlex.join([*_without(unwanted), "sbatch", "FILE"]),
        )
    warn_of_refusals(work.jobs[0], pipeline, place)


def _queue(work: "Work", allocation: "Allocation", script: Path) -> None:
    """Submit the script, or print the command that does."""
    from batchgen.cluster.script import job_name, requested_options, rival_variables

    # The options repeat the header, since the host may have variables that a container lacks.
    arguments = [*requested_options(work, allocation), str(script)]
    unwanted = unwanted_variables(os.environ, rival_variables(work, allocation))
    if not commands.has_slurm():
        log.warning("Nothing is queued yet: there is no sbatch here. Run this on the host:")
        click.echo(os.fsencode(shlex.join([*_without(unwanted), "sbatch", *arguments])))
        return
    if others := commands.queued_jobs(job_name(work.output)):
        log.warning("Jobs %s also write this output, and will share the work", ", ".join(others))
    click.echo(f"Submitted batch job {commands.sbatch(arguments, unwanted)}")
    log.info("Watch it with: batchgen status %s", shlex.quote(str(work.output)))


def _without(variables: list[str]) -> list[str]:
    return ["env", *(f"--unset={variable}" for variable in variables)] if variables else []


def _begin(work: "Work", pipeline: "Pipeline | None", place: "Placement") -> "Work | None":
    """Fetch the models, check the input and write the manifest. None if no work is left."""
    from transformers.utils.logging import disable_progress_bar

    from batchgen.measure.survey import warn_of_small_cache
    from batchgen.pipeline.check import accept, prepare_stages
    from batchgen.pipeline.status import status_of
    from batchgen.runtime.prepare import prepare
    from batchgen.store.resume import join_job

    if not sys.stderr.isatty():
        disable_progress_bar()
    job = work.jobs[0]
    prepared = prepare_stages(pipeline, place, None) if pipeline else [prepare(job, *place(job))]
    warn_of_small_cache(job.speed, first := prepared[0], place(job)[1])
    if pipeline is None:
        complete = join_job(first.folder, first.manifest).is_complete(first.folder)
        return None if complete else work
    # A later stage has no manifest yet to hold its commit, so the script does.
    pipeline = pipeline.pinned(ready.target.commit for ready in prepared)
    accept(pipeline, prepared, chain=pipeline.digest)
    join_job(first.folder, first.manifest)
    return None if status_of(work.output).complete else pipeline.work


@click.command()
@output_argument
def cancel(output: Path) -> None:
    """Stop the chain of Slurm jobs that writes OUT, keeping all progress."""
    from batchgen.cluster.script import chain_folder, job_name

    with reporting():
        # A script from --dry-run may be queued before its output folder exists.
        ids = commands.cancel_jobs(job_name(output)) if commands.has_slurm() else []
        if ids:
            click.echo(f"Cancelled jobs {', '.join(ids)}. Submit again to resume.")
            return
        if not any(output.glob(".batchgen*")):
            raise Refusal(f"No job has begun in {output}. Name the --output folder of a chain.")
        # Slurm knows no such job, or can't be reached from this container. The batch script also
        # polls this file, and stops if it was submitted no later than the second written there.
        chain_folder(output).mkdir(exist_ok=True)
        (chain_folder(output) / "cancelled").write_text(f"{int(time.time())}\n")
        time.sleep(1)  # Or a `submit` in the same second would be cancelled too.
    click.echo(
        "The chain is marked as cancelled: a running job stops within seconds, and a waiting "
        "one as soon as it starts. Submit again to resume."
    )


# Batch scripts that an earlier release queued call this, so its flags and output never change.
@click.command(hidden=True)
@output_argument
@click.option("--max-error-share", type=float, required=True)
@click.option("--max-truncated-share", type=float, required=True)
def progress(output: Path, **shares: float) -> None:
    """For batch scripts: print `complete`, `failing`, or a word that changes as work is done."""
    from batchgen.job.early_stop import MostlyFailing
    from batchgen.pipeline.folder import CHAIN_VARIABLE, PipelineFolder
    from batchgen.pipeline.status import pipeline_progress

    with reporting():
        try:
            if (outline := (folder := PipelineFolder(output)).read()) is None:
                word = _job_progress(output, Safeguards.select(shares))
            else:  # The outline has each stage's own shares.
                word = pipeline_progress(folder, outline, os.environ.get(CHAIN_VARIABLE))
        except MostlyFailing as failure:
            click.echo(failure, err=True)
            word = "failing"
    click.echo(word)


def _job_progress(output: Path, safeguards: Safeguards) -> str:
    from batchgen.job.early_stop import check_early_samples
    from batchgen.store.folder import OutputFolder
    from batchgen.store.manifest import read_manifest
    from batchgen.store.status import saved_work
    from batchgen.store.verify import confirm_complete

    if (manifest := read_manifest(folder := OutputFolder(output))) is None:
        return "0-0"
    check_early_samples(folder, manifest, safeguards)
    if not manifest.is_complete(folder):
        return saved_work(folder, manifest)
    confirm_complete(folder, manifest)
    return "complete"
