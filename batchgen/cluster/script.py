"""Writes the batch script of a chain of Slurm jobs."""

import hashlib
import os
import re
import shlex
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Self

import jinja2

from batchgen.cluster.environment import FILTERS, GPU_VARIABLES, SITE_VARIABLES, rivals_of
from batchgen.cluster.sites import SLURM_FILES, Site
from batchgen.settings import Job
from batchgen.settings.declaration import changed, flag_of

# Slurm may send the signal a minute early, which would leave a short job no time at all.
SHORTEST_SIGNALLED_MINUTES = 10
CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE")


@dataclass(frozen=True, kw_only=True)
class Allocation:
    """The resources and environment that each Slurm job of the chain gets."""

    site: Site
    nodes: int
    gpus_per_node: int
    minutes: int
    account: str | None = None
    partition: str | None = None
    container: str | None = None
    binds: tuple[str, ...] = ()
    setup: Path | None = None

    @property
    def tasks(self) -> int:
        return self.nodes * self.gpus_per_node

    def doubts(self) -> Iterator[str]:
        """What will probably fail. A profile can be out of date, and nodes can have other files."""
        for partition in (self.partition or "").split(","):
            limits = [limit for limit in self.site.limits if limit.partition == partition]
            limit = next((limit for limit in limits if self.nodes <= limit.nodes), None)
            if limits and limit is None:
                yield (
                    f"--nodes {self.nodes} is above the site's limit of {limits[-1].nodes} nodes "
                    f"in the partition {partition}."
                )
            elif limit is not None and self.minutes > limit.minutes:
                yield (
                    f"--time {_clock(self.minutes)} is above the site's limit of "
                    f"{_clock(limit.minutes)} for a job of this size in the partition {partition}. "
                    "Ask for less: the chain queues as many jobs as it needs."
                )
        # From inside a container, the host's files can't be seen.
        if self.container is not None and self.container != enclosing_container():
            sources = (each.partition(":")[0] for bind in self.binds for each in bind.split(","))
            for flag, path in (("--container", self.container), *(("--bind", s) for s in sources)):
                if "://" not in path and not os.path.exists(path):  # noqa: PTH110
                    yield f"{flag} {path}: no such file or folder here."


def _clock(minutes: int) -> str:
    return f"{minutes // 60}:{minutes % 60:02d}:00"


@dataclass(frozen=True)
class Work:
    """What a chain runs: one job, or a job for each stage of a pipeline."""

    output: Path
    jobs: tuple[Job, ...]
    flags: tuple[str, ...]  # of `run`, without --output
    environment: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, job: Job) -> Self:
        return cls(job.output, (job,), tuple(_run_flags(job)))

    @property
    def group_sizes(self) -> set[int]:
        return {job.speed.tensor_parallel_size for job in self.jobs}


def chain_folder(output: Path) -> Path:
    """The chain's files are outside .batchgen/, which exists only once the job has begun."""
    return output.resolve() / ".batchgen-slurm"


def job_name(output: Path) -> str:
    """The Slurm job name, which a whole chain shares so that it can be cancelled at once."""
    path = output.resolve()
    digest = hashlib.blake2b(os.fsencode(path), digest_size=3).hexdigest()
    return f"batchgen-{re.sub(r'[^A-Za-z0-9_.-]', '_', path.name)[:32]}-{digest}"


def enclosing_container() -> str | None:
    return os.environ.get("APPTAINER_CONTAINER") or os.environ.get("SINGULARITY_CONTAINER")


def render_script(work: Work, allocation: Allocation, fetched: bool) -> bytes:
    """Return the script. With `fetched`, the models are cached, so nodes run offline."""
    site = allocation.site
    # RCCL needs a group's GPUs visible to each other, which binding them to tasks would prevent.
    grouped = max(work.group_sizes) > 1
    srun = site.node_srun if grouped else site.srun
    environment = {name: os.environ[name] for name in CACHE_VARIABLES if name in os.environ}
    environment |= work.environment
    if fetched or site.offline:
        environment["HF_HUB_OFFLINE"] = "1"
    jinja = jinja2.Environment(
        loader=jinja2.FileSystemLoader(SLURM_FILES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    jinja.filters["quote"] = _quote
    text = jinja.get_template("chain.sh.jinja").render(
        header=list(_header(work, allocation)),
        folder=Path.cwd(),
        output=work.output.resolve(),
        cancel_file=chain_folder(work.output) / "cancelled",
        environment=environment,
        site=site,
        in_container=allocation.container is not None,
        rivals=rival_variables(work, allocation),
        filters=FILTERS,
        site_variables=SITE_VARIABLES,
        gpu_variables=GPU_VARIABLES,
        grouped=grouped,
        setup=allocation.setup and allocation.setup.resolve(),
        command=" ".join(map(_quote, _command(work, allocation))),
        srun=shlex.join(_fill(option, allocation) for option in srun),
        flags=work.flags,
        safeguards=work.jobs[0].safeguards,
    )
    return os.fsencode(text)


def _quote(value: object) -> str:
    """A carriage return is spelled out, since sbatch refuses a script with DOS line ends."""
    return shlex.quote(str(value)).replace("\r", "'$'\\r''")


def rival_variables(work: Work, allocation: Allocation) -> list[str]:
    """The environment variables that would override what the script asks for."""
    return rivals_of((*_header(work, allocation), *allocation.site.srun))


def requested_options(work: Work, allocation: Allocation) -> Iterator[str]:
    """The options of sbatch that come from `submit`'s own flags."""
    site = allocation.site
    yield f"--job-name={job_name(work.output)}"
    yield f"--nodes={allocation.nodes}"
    yield f"--time={_clock(allocation.minutes)}"
    if allocation.account:
        project = allocation.account.removesuffix(site.account_suffix)
        yield f"--account={project}{site.account_suffix}"
    if allocation.partition:
        yield f"--partition={allocation.partition}"


def _header(work: Work, allocation: Allocation) -> Iterator[str]:
    # Of two equal options the later wins, so the user's come after the profile's.
    yield from (_fill(option, allocation) for option in allocation.site.sbatch)
    yield from requested_options(work, allocation)
    yield from ("--requeue", "--output=batchgen-%j.log", "--open-mode=append")
    if allocation.minutes >= SHORTEST_SIGNALLED_MINUTES:
        yield "--signal=USR1@30"


def _fill(option: str, allocation: Allocation) -> str:
    """Substitute the allocation's numbers for {nodes}, {gpus*7} and the like."""
    numbers = {
        "nodes": allocation.nodes,
        "gpus": allocation.gpus_per_node,
        "tasks": allocation.tasks,
    }
    pattern = r"\{(nodes|gpus|tasks)(?:\*(\d+))?\}"
    return re.sub(pattern, lambda match: str(numbers[match[1]] * int(match[2] or 1)), option)


def _command(work: Work, allocation: Allocation) -> list[str]:
    """How a node starts batchgen. -P keeps the working folder off Python's path."""
    this_python = [sys.executable, "-P", "-m", "batchgen"]
    if allocation.container is None:
        return this_python
    binds = [
        word for path in (*allocation.binds, *_needed_folders(work)) for word in ("--bind", path)
    ]
    runtime = [*shlex.split(allocation.site.container_command), *binds, allocation.container]
    return runtime + (this_python if enclosing_container() else ["batchgen"])


def _needed_folders(work: Work) -> list[str]:
    """The outermost folders that hold the jobs' files. A bind can't name a comma or a colon."""
    caches = filter(None, map(os.environ.get, CACHE_VARIABLES))
    folders = set()
    for name in (".", str(work.output), *caches, *chain.from_iterable(map(_paths, work.jobs))):
        path = Path(name).absolute()
        while not path.is_dir() or re.search("[,:]", str(path)):
            path = path.parent
        folders |= {Path(os.path.normpath(path)), path.resolve()}
    folders.discard(Path("/"))
    return sorted(str(path) for path in folders if folders.isdisjoint(path.parents))


def _paths(job: Job) -> list[str]:
    text = job.text
    models = [m for m in (text.model, job.speed.draft_model) if m and Path(m).is_dir()]
    named = (
        *(text.prompt_template, text.prompt_variants, text.system_template, text.chat_template),
        *(text.json_schema, text.chat_template_kwargs),
        (text.rollout or "").rpartition(":")[0],
        *(draw.partition("=")[2] for draw in text.draw),
    )
    files = [name for name in named if name and os.path.exists(name)]  # noqa: PTH110
    return [*job.inputs, *models, *files, *filter(None, [job.speed.tune_cache])]


def _run_flags(job: Job) -> Iterator[str]:
    """The flags that give this job again, whatever mix of flags and a job file described it."""
    yield from (f"--input={pattern}" for pattern in job.inputs)
    yield f"--model={job.text.model}"
    for name, value in (changed(job.text) | changed(job.speed) | changed(job.safeguards)).items():
        flag = flag_of(name)
        if value is True:
            yield flag
        elif name != "model":
            yield from (f"{flag}={v}" for v in (value if isinstance(value, tuple) else [value]))
