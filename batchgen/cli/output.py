"""The commands that look at an output folder, or reopen it: `status`, `verify` and `retry`."""

import json
import shlex
from pathlib import Path

import click

from batchgen.cli.options import output_argument, reporting
from batchgen.errors import Failure
from batchgen.settings.declaration import COUNT


@click.command()
@output_argument
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def status(output: Path, as_json: bool) -> None:
    """Show the progress, speed and failures of the job or pipeline in OUT."""
    from batchgen.pipeline.status import status_of

    with reporting():
        state = status_of(output)
    click.echo(json.dumps(state.to_record()) if as_json else state)


@click.command()
@output_argument
def verify(output: Path) -> None:
    """Read every part in OUT, and exit 0 only if each sample is there exactly once."""
    from batchgen.pipeline.folder import PipelineFolder
    from batchgen.pipeline.output import find_pipeline_problems
    from batchgen.store.folder import OutputFolder
    from batchgen.store.manifest import require_manifest
    from batchgen.store.verify import find_problems

    with reporting():
        if (outline := (stages := PipelineFolder(output)).read()) is None:
            manifests = [require_manifest(folder := OutputFolder(output))]
            found = find_problems(folder, manifests[0])
        else:
            manifests = list(filter(None, stages.manifests(outline.names)))
            found = find_pipeline_problems(stages, outline)
        problems = 0
        for problem in found:
            click.echo(problem)
            problems += 1
        if problems:
            raise Failure(f"{output} is not whole. Problems found: {problems:,}.")
    samples = sum(manifest.samples for manifest in manifests)
    click.echo(f"Each of the {samples:,} samples is there exactly once.")


@click.command()
@output_argument
@click.option("--errors", is_flag=True, help="Regenerate the failed samples. The default.")
@click.option("--truncated", is_flag=True, help="Continue the samples that were cut at the limit.")
@click.option("--max-tokens", type=COUNT, metavar="N", help="The new limit, for --truncated.")
def retry(output: Path, errors: bool, truncated: bool, max_tokens: int | None) -> None:
    """Reopen samples of the finished job in OUT, for the next `run` or `submit`.

    In a pipeline, that job is the last stage that has begun.
    """
    from batchgen.pipeline.output import stage_to_retry
    from batchgen.store import rounds
    from batchgen.store.folder import OutputFolder, printable

    if truncated != (max_tokens is not None):
        raise click.UsageError("--truncated and --max-tokens go together.")
    with reporting():
        job = stage_to_retry(output)
        count = rounds.retry(OutputFolder(job), errors or not truncated, max_tokens)
    if count:
        click.echo(f"Samples reopened: {count:,}. Run the job's command again to generate them.")
    else:
        click.echo("No sample needs this, so nothing was reopened.")
    if job != output:
        other = printable(shlex.quote(str(output / "STAGE")))
        click.echo(f"That was the stage `{job.name}`. For an earlier one: batchgen retry {other}")
