"""Turns a job's settings and its `stages` into one job for each stage."""

import json
import logging
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from batchgen.cluster.script import Work
from batchgen.errors import Failure, Refusal
from batchgen.inputs.staging import digest
from batchgen.pipeline.folder import (
    CHAIN_VARIABLE,
    DATASET,
    LOST,
    Outline,
    PipelineFolder,
    StageOutline,
)
from batchgen.runtime.run import build_job
from batchgen.settings import JOB_GROUPS, NAMED_DRAFTERS, Job
from batchgen.settings.declaration import changed, declared, flag_of, items_of
from batchgen.settings.export import ExportSettings
from batchgen.settings.files import EXPORT_KEYS, STAGE_KEYS, expand_home, known_key

log = logging.getLogger(__name__)

NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,63}")
# The dataset's folder, and the names that mean something else in a template.
RESERVED_NAMES = (DATASET, "row", "row_index", "sample_index", "true", "false", "none", "self")
# Only the first stage reads the pipeline's input, so at the top these are for it alone.
SOURCE_SETTINGS = ("rows", "input_dataset_config", "input_dataset_split")
INPUT_SETTINGS = (
    *(*SOURCE_SETTINGS, "where", "max_examples", "split_tokens", "draw", "prompt_variants"),
    "keep_columns",
)
# At the top, these go with the model there.
MODEL_SETTINGS = ("revision", "draft_model", "chat_template")
# A stage that gives one setting of a group takes none of the others from the top.
ALTERNATIVES = (
    ("prompt_column", "prompt_template", "prompt_variants", "rollout"),
    ("system_prompt", "system_template"),
    ("json_schema", "json_schema_column", "regex", "choice"),
    ("chat_template", "no_chat_template"),
    ("continue_final_message", "drop_final_message"),
)


@dataclass(frozen=True)
class Stage:
    name: str
    job: Job  # Its `where` also leaves out the samples that the stage before lost.
    where: str | None  # the user's own
    accept: tuple[str, ...]  # the finish reasons of the stage before that flow in, beside `stop`
    names_model: bool  # whether it or the top does, rather than leave it to the default

    def keywords(self) -> dict[str, Any]:
        """What gives this stage again with nothing at the top but the input."""
        job = self.job
        values = changed(job.text) | changed(job.speed) | changed(job.safeguards)
        values |= {"model": job.text.model, "where": self.where, "accept": self.accept or None}
        if job.text.json_schema:
            values["parse_json"] = job.text.parse_json
        left_out = ("output_column", *SOURCE_SETTINGS)
        own = {key: v for key, v in values.items() if v is not None and key not in left_out}
        return {"name": self.name} | own

    @contextmanager
    def blamed(self) -> Iterator[None]:
        with prefixed(f"Stage `{self.name}`"):
            yield


@dataclass(frozen=True)
class Pipeline:
    output: Path
    stages: tuple[Stage, ...]
    export: ExportSettings | None

    @property
    def folder(self) -> PipelineFolder:
        return PipelineFolder(self.output)

    @property
    def names(self) -> list[str]:
        return [stage.name for stage in self.stages]

    def flags(self) -> list[str]:
        """The flags of `run` that give this pipeline again, without its job file."""
        first = self.stages[0].job
        flags = [f"--input={pattern}" for pattern in first.inputs]
        source = {name: getattr(first.text, name) for name in SOURCE_SETTINGS}
        flags += [f"{flag_of(name)}={value}" for name, value in source.items() if value]
        flags += [f"--stages={json.dumps(s.keywords(), ensure_ascii=False)}" for s in self.stages]
        if self.export is not None:
            flags.append(f"--export={json.dumps(changed(self.export), ensure_ascii=False)}")
        return flags

    @property
    def digest(self) -> str:
        return digest(self.flags())

    @property
    def work(self) -> Work:
        """For a Slurm chain, which is known by the digest."""
        jobs = tuple(stage.job for stage in self.stages)
        return Work(self.output, jobs, tuple(self.flags()), {CHAIN_VARIABLE: self.digest})

    def outline(self, chain: str | None) -> Outline:
        stages = [
            StageOutline(
                name=stage.name,
                model=stage.job.text.model,
                accept=list(stage.accept),
                where=stage.where and stage.job.text.where,
                max_error_share=stage.job.safeguards.max_error_share,
                max_truncated_share=stage.job.safeguards.max_truncated_share,
            )
            for stage in self.stages
        ]
        return Outline(stages, changed(self.export) if self.export else None, self.digest, chain)

    def pinned(self, commits: Iterable[str | None]) -> "Pipeline":
        """With each stage's model at its commit. A model in a folder has none."""

        def pin(stage: Stage, commit: str | None) -> Stage:
            text = replace(stage.job.text, revision=commit or stage.job.text.revision)
            return replace(stage, job=replace(stage.job, text=text))

        return replace(self, stages=tuple(map(pin, self.stages, commits)))


def read_pipeline(keywords: Mapping[str, Any], typed: Collection[str] = ()) -> Pipeline | None:
    """From a command's values by their Python names. None if they describe a plain job.

    A value that was not given must be absent or None. `typed` names those from the command line.
    """
    whole = build_job(keywords)
    if not keywords.get("stages"):
        if keywords.get("export") is not None:
            raise Refusal("`export` needs `stages`. For a plain job, use `batchgen export`.")
        if PipelineFolder(whole.output).read() is not None:
            raise Refusal(
                f"--output {whole.output} holds a pipeline. Give its job file with --job, or name "
                "another folder."
            )
        return None
    top = {s.name: v for s in declared(*JOB_GROUPS) if (v := keywords.get(s.name)) is not None}
    stages: list[Stage] = []
    unused = set(top)
    for number, given in enumerate(items_of("stages", keywords["stages"], many=True), 1):
        own = _mapping(given, STAGE_KEYS, f"Stage {number}")
        name = _name(own.pop("name", None), number, stages)
        inherited = _inherited(top, own, whole.text.model, first=not stages)
        unused -= inherited.keys()
        for key in sorted(own.keys() & typed):
            log.warning("Stage `%s` keeps its own value in place of %s", name, flag_of(key))
        with prefixed(f"Stage `{name}`"):
            if misplaced := own.keys() & SOURCE_SETTINGS:
                raise Refusal(f"`{flag_of(min(misplaced))[2:]}` goes at the top of the file.")
            stages.append(_stage(name, inherited | own, whole, stages[-1] if stages else None))
    for key in sorted(unused.difference(typed)):
        log.warning("No stage uses the `%s` at the top of the job file", flag_of(key)[2:])
    return Pipeline(whole.output, tuple(stages), _export(keywords.get("export")))


def _mapping(given: Any, known: Collection[str], where: str) -> dict[str, Any]:
    """By Python names. A batch script gives JSON, and a job file or Python a dict."""
    try:
        given = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError) as error:
        raise Refusal(f"{where} is not valid JSON: {error}") from error
    if not isinstance(given, Mapping):
        raise Refusal(f"{where} must map keys to values.")
    values = {known_key(str(key), known, where).replace("-", "_"): v for key, v in given.items()}
    return {name: expand_home(name, value) for name, value in values.items()}


def _name(name: Any, number: int, earlier: list[Stage]) -> str:
    if not (isinstance(name, str) and NAME.fullmatch(name)):
        raise Refusal(
            f"Stage {number} needs a `name` for its folder and its column: a letter, and then up "
            f"to 63 letters, digits or underscores.{'' if name is None else f' It has {name!r}.'}"
        )
    if name.lower() in RESERVED_NAMES:
        raise Refusal(f"A stage can't be named `{name}`, which has another meaning.")
    # SQL and some file systems ignore case.
    if name.lower() in (stage.name.lower() for stage in earlier):
        raise Refusal(f"Two stages are named `{name}`. Names must differ by more than case.")
    return name


def _inherited(top: dict[str, Any], own: dict[str, Any], model: str, first: bool) -> dict[str, Any]:
    """The values at the top that apply to a stage with these keys of its own."""
    left_out = set(own)
    if not first:
        left_out.update(INPUT_SETTINGS, () if "truncate_documents" in top else ["document_column"])
    if str(own.get("model", model)) != model:
        left_out.update(MODEL_SETTINGS)
        if top.get("speculate") in ("mtp", *NAMED_DRAFTERS) and "draft_model" not in own:
            left_out.add("speculate")
    for group in ALTERNATIVES:
        if any(own.get(name) is not None for name in group):
            left_out.update(group)
    if not own.get("json_schema", None if "json_schema" in left_out else top.get("json_schema")):
        left_out.add("parse_json")
    return {name: value for name, value in top.items() if name not in left_out}


def _stage(name: str, values: dict[str, Any], whole: Job, before: Stage | None) -> Stage:
    if values.get("output_column") is not None:
        raise Refusal("its name is its output column, so it takes no `output-column`.")
    accept = set(map(str, items_of("accept", values.get("accept") or (), many=True)))
    if accept and before is None:
        raise Refusal("`accept` goes in the next stage, which is to take this one's samples.")
    if accept - LOST.keys():
        raise Refusal(f"`accept` lists finish reasons of the stage before: {', '.join(LOST)}.")
    if values.get("parse_json") is None:
        values["parse_json"] = values.get("json_schema") is not None and not values.get("rollout")
    inputs = whole.inputs if before is None else before.job.output
    job = build_job(values | {"input": inputs, "output": whole.output / name})
    where = own = job.text.where
    if before is not None:
        if before.job.text.max_tokens == 0:  # It only scores its prompts.
            accept.add("length")
        if lost := ", ".join(f"'{reason}'" for reason in LOST if reason not in accept):
            where = f'"{before.name}_finish_reason" NOT IN ({lost})'
            # Unlike AND, CASE keeps the lost samples from the user's expression.
            where = f"CASE WHEN {where} THEN ({own}\n) END" if own else where
    job = replace(job, text=replace(job.text, where=where, output_column=name))
    return Stage(name, job, own, tuple(sorted(accept)), values.get("model") is not None)


def _export(given: Any) -> ExportSettings | None:
    if given is None:
        return None
    values = _mapping(given, EXPORT_KEYS, "`export`")
    with prefixed("`export`"):
        if (settings := ExportSettings.select(values)).partial:
            raise Refusal("it runs when the last stage is complete, so it takes no `partial`.")
    return settings


@contextmanager
def prefixed(subject: str) -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        raise type(failure)(f"{subject}: {failure}") from failure
