"""Real engines on models in memory, and transformers' `generate` as their oracle."""

import copy
from functools import partial

import numpy as np
import torch

from batchgen.device.context import Launching
from batchgen.device.sampler import SamplingRules
from batchgen.drafters.draft_model import draft_model_spec
from batchgen.engine.engine import Engine
from batchgen.engine.request import Request
from batchgen.engine.stops import StopRules
from batchgen.model.loader.load import (
    COMPARED_TOKENS,
    make_paged,
    paged_logits,
)
from batchgen.runtime.builder import Models, build_engine
from batchgen.settings import Sampling, SpeedSettings
from batchgen_kernels.cpu import CPU_KERNELS
from fake_runner import allow_preemption, drain
from random_models import END, VOCAB

RULES = SamplingRules((END,))


def random_prompts(*lengths):
    """Prompts of few different tokens, so that lookup finds matches, with a shared beginning."""
    rng = np.random.default_rng(0)
    shared = rng.integers(3, 9, 20)
    return [np.r_[shared, rng.integers(3, 9, n)][:n].astype(np.int32) for n in lengths]


def paged(module, kernels=CPU_KERNELS):
    return make_paged(copy.deepcopy(module), kernels, VOCAB)


def with_draft_models(target, *drafters):
    return Models(target, [draft_model_spec(drafter) for drafter in drafters])


def real_runner(models, context=256, overlap=False, recorder=None, rules=RULES, **speed):
    settings = SpeedSettings(**{"max_num_seqs": 8} | speed)
    launching = Launching(overlap, recorder)
    return build_engine(models, settings, context, rules, launching=launching).runner


def engine_on(runner):
    return Engine(runner, runner.ctx.capacity, StopRules((END,), (), str))


def real_engine(*modules, kernels=CPU_KERNELS, **options):
    return engine_on(
        real_runner(with_draft_models(*(paged(m, kernels) for m in modules)), **options)
    )


def complete(engine, prompts, max_tokens, **sampling):
    requests = [
        Request(row, 0, prompt, max_tokens, Sampling(**sampling), key=row)
        for row, prompt in enumerate(prompts)
    ]
    drain(engine, requests)
    return [request.sample for request in requests]


def tokens_of(samples):
    return [sample.tokens for sample in samples]


def greedy(module, prompt, max_tokens):
    inputs = torch.tensor(prompt)[None].long()
    output = module.generate(
        inputs, attention_mask=torch.ones_like(inputs), do_sample=False, max_new_tokens=max_tokens
    )
    return output[0, len(prompt) :].tolist()


def slightly_different(module):
    """A drafter that is often, but not always, right."""
    other = copy.deepcopy(module)
    generator = torch.Generator().manual_seed(1)
    for weight in other.parameters():
        weight.data += 0.008 * torch.randn(weight.shape, generator=generator)
    return other


def assert_generates_as(module, models, prompts, max_tokens=12, **speed):
    """The tokens of transformers' `generate`, with the log probabilities of its forward pass."""
    runner = real_runner(models, rules=SamplingRules((END,), logprobs=True), **speed)
    engine = engine_on(runner)
    for prompt, sample in zip(
        prompts, complete(engine, prompts, max_tokens, temperature=0), strict=True
    ):
        assert sample.tokens == greedy(module, prompt, max_tokens)
        tokens = torch.tensor([*prompt, *sample.tokens]).long()
        with torch.no_grad():
            logprobs = module(tokens[None, :-1]).logits[0].log_softmax(1)
        expected = logprobs.gather(1, tokens[1:, None])[len(prompt) - 1 :, 0]
        torch.testing.assert_close(torch.tensor(sample.logprobs), expected, rtol=0, atol=2e-4)
    return engine


SCORING = SamplingRules((END,), top_logprobs=3, prompt_logprobs=True)


def assert_scored_as(module, prompts, samples):
    """Under SCORING, the samples have the log probabilities of transformers' forward pass."""
    close = partial(torch.testing.assert_close, rtol=0, atol=2e-4)
    for prompt, sample in zip(prompts, samples, strict=True):
        tokens, last = torch.tensor([*prompt, *sample.tokens]).long(), len(prompt) - 1
        with torch.no_grad():
            logprobs = module(tokens[None]).logits[0, :-1].log_softmax(1)
        assert sample.prompt_token_ids == prompt.tolist()
        close(torch.tensor(sample.prompt_logprobs), logprobs.gather(1, tokens[1:, None])[:last, 0])
        best = logprobs[last:].topk(3)
        assert sample.top_token_ids == best.indices.tolist()
        close(torch.tensor(sample.top_logprobs).view(-1, 3), best.values)


def assert_logits_as(module, model):
    tokens = torch.randint(VOCAB, (2, COMPARED_TOKENS))
    with torch.no_grad():
        expected = module(tokens).logits
    torch.testing.assert_close(paged_logits(model, tokens), expected, rtol=0, atol=1e-4)


# They are longer than the fewest pages that a sparse pass reads.
LONG_PROMPTS = random_prompts(150, 200, 7, 177)


def assert_self_drafting_keeps_the_text(models, temperature=0.8, max_tokens=40, **speed):
    texts, forced = [], {"speculate": "self", "num_speculative_tokens": 3}
    for settings in ({"speculate": "off"}, forced | speed):
        engine = allow_preemption(engine_on(real_runner(models, **settings)))
        texts.append(tokens_of(complete(engine, LONG_PROMPTS, max_tokens, temperature=temperature)))
    assert texts[0] == texts[1]
    assert 0 < engine.counts.accepted < engine.counts.drafts
    return engine
