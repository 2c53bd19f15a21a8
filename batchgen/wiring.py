"""What an engine's process does: wires a job's files, its model and an engine together."""

import sys
from dataclasses import replace

import torch
from transformers.utils.logging import disable_progress_bar

from batchgen.assembly import load_models, prepare_runner
from batchgen.engine.loop import Engine
from batchgen.fit import local_gpu
from batchgen.group import leading
from batchgen.job.joining import join_job
from batchgen.job.prompts import Prompter
from batchgen.job.worker import Worker
from batchgen.prepare import prepare
from batchgen.process.child import Assignment, Link
from batchgen.recipe import stop_rules


def run_job(assignment: Assignment, link: Link) -> None:
    """Generate until the output is complete or a signal comes."""
    job, seat = assignment.job, link.take_seat(assignment, torch.cuda.device_count())
    if seat.rank or not sys.stderr.isatty():
        disable_progress_bar()
    folder, paths, target, drafter, wanted, rules = prepare(
        job, seat.workers, local_gpu(seat.device)
    )
    if folder.state.exists() and (manifest := join_job(folder, wanted)).is_complete(folder):
        manifest.bind(folder).clear_work(folder.parts())
        return

    speed, stops = replace(job.speed, device=seat.device), stop_rules(wanted.recipe, target)
    with leading(speed, link.abandon) as backend:
        models = load_models(target, drafter, backend, wanted.recipe)
        runner = prepare_runner(models, speed, wanted.recipe.max_model_len, rules)
        engine = Engine(runner, runner.stage.capacity, stops)
        link.stop.defer()
        # Only now, so that a model that is refused leaves no job behind.
        manifest = join_job(folder, wanted)
        prompter = Prompter(target.tokenizer, manifest.recipe, manifest.created, target.vocab)
        Worker(folder, manifest, paths, prompter, engine, job.safeguards, seat).run()
