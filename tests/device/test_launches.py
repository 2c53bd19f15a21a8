"""How many launches a step takes outside the layers, with its copies to and from the device."""

from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

from batchgen.device.sampler import SamplingRules
from batchgen.drafters.draft_model import draft_model_spec
from batchgen.engine.plan import Constraint
from batchgen.runtime.builder import Models
from batchgen_kernels import triton_kernels
from batchgen_kernels.chips import CHIPS
from launches import record_launches
from meta_steps import RULES, first_step, meta_head, meta_model, meta_weights, with_depth
from random_models import LLAMA_3_8B

KERNELS = triton_kernels(CHIPS["gfx942"])
PLAIN = SamplingRules((1, 2))


def llama(layers):
    module = meta_weights("llama", LLAMA_3_8B | {"num_hidden_layers": layers}, kernels=KERNELS)
    with record_launches():
        return meta_model(module, kernels=KERNELS)


def launches(models, rules=PLAIN, passes=0, **speed):
    """Of a step that also admits a request and adds its pages."""
    runner, plan = first_step(models, rules, **speed)
    assert plan.admissions is not None and len(plan.new_pages)
    with record_launches() as names:
        runner.launch(with_depth(plan, passes))
    return Counter(names)


def outside_the_layers(rules):
    one, two = (launches(Models(llama(layers)), rules) for layers in (1, 2))
    return one - (two - one)


def test_a_step_with_n_gram_drafts_has_few_launches_outside_the_layers():
    fixed = outside_the_layers(PLAIN)
    assert fixed["allot_drafts_kernel"] == fixed["guess_kernel"] == 1
    assert fixed.total() <= 45 and "sort" not in fixed, fixed


def test_penalties_a_minimum_length_and_logprobs_add_few_launches():
    fixed = outside_the_layers(RULES)
    assert fixed["penalize_kernel"] and fixed.total() <= 60, fixed


def test_scoring_and_a_rollout_s_grammars_read_nothing_on_the_host():
    """The meta device holds no values. No request of this step has a grammar."""
    grammar = SimpleNamespace(model_words=4008, default=Constraint())
    rules = replace(PLAIN, grammar=grammar, top_logprobs=20, prompt_logprobs=True)
    found = launches(Models(llama(1)), rules)
    assert (found["logprobs_kernel"], found["topk"], found["restrict_kernel"]) == (2, 1, 1)


def drafting(drafter, speculate):
    """What each pass takes besides its one layer, and what drafting adds once to a step."""
    target = llama(1)
    plain = launches(Models(target), speculate="off")
    layer = launches(Models(llama(2)), speculate="off").total() - plain.total()
    models = Models(target, [drafter(target)])
    one, two = (launches(models, passes=passes, speculate=speculate) for passes in (1, 2))
    assert two["extend_chains_kernel"] == 2 and "sort" not in two
    each = two.total() - one.total()
    return each - layer, one.total() - each - plain.total()


def test_a_draft_model_s_passes_have_few_launches_outside_its_layers():
    each_pass, once = drafting(lambda target: draft_model_spec(llama(1)), "draft")
    assert each_pass <= 20 and once <= 30


def test_an_eagle3_head_s_passes_have_few_launches_outside_its_layer():
    each_pass, once = drafting(meta_head, "eagle3")
    assert each_pass <= 20 and once <= 30
