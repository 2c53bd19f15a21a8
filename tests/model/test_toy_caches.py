"""Kinds of cache that batchgen has never heard of, in a Llama's second layer.

The oracle is the same model with a dense formula in that layer, run on each whole sequence.
"""

import pytest
import torch
from torch import nn

from batchgen.engine.cache_layout import CacheSpec
from batchgen.errors import Refusal
from batchgen.model.attention import AttentionCall
from batchgen.model.cache import CACHE_KINDS, LayerCache
from batchgen.model.footprint import measure_footprint
from batchgen.model.loader.skeleton import build_skeleton
from batchgen.settings import FULL_PRECISION
from batchgen_kernels.attention import PAGE_SIZE
from engines import complete, paged, random_prompts, real_engine, tokens_of
from fake_runner import allow_preemption
from random_models import END, random_model
from tape import Tape

PROMPTS = random_prompts(1, 17, 40, 45, 33, 21)
KEPT = 8  # more than a step's drafts


def owners(batch):  # [tokens, slots] float: 1 for a token's slot, and none for padding
    tokens = torch.arange(len(batch.tokens))[:, None]
    return ((batch.query_start[:-1] <= tokens) & (tokens < batch.query_start[1:])).float()


class RunningMean(LayerCache):
    """Recurrent: the mean of all values so far. It keeps a slot's last few sums, to undo drafts."""

    @staticmethod
    def dense(value):
        return value.cumsum(1) / torch.arange(1, value.shape[1] + 1)[:, None, None]

    @property
    def spec(self):
        width = self.shape.kv_heads * self.shape.head_dim
        return CacheSpec(slot_bytes=4 * (KEPT + 1) * width + 4, prefix_caching=False)

    def new_state(self, slots):
        width = self.shape.kv_heads * self.shape.head_dim
        total, recent = torch.zeros(slots, width), torch.zeros(slots, KEPT, width)
        return total, recent, torch.zeros(slots, dtype=torch.int32)

    def commit(self, batch):
        total, recent, length = self.state
        first = batch.context - batch.query_start.diff()
        rejected = (length - first).clamp(0, KEPT - 1)
        total.copy_(recent[torch.arange(len(first)), rejected] * (first > 0)[:, None])

    def forward(self, call, batch):
        (total, recent, length), owner = self.state, owners(batch)
        sums = owner @ total + (owner @ owner.T).tril() @ call.value.flatten(1)
        fed = batch.query_start.diff() > 0
        latest = (batch.query_start[1:, None] - 1 - torch.arange(KEPT)).clamp(min=0)
        recent.copy_(sums[latest].where(fed[:, None, None], recent))
        length.copy_(batch.context.where(fed, length))
        return (sums / (batch.positions[:, None] + 1)).view(call.value.shape)


class TokenShift(LayerCache):
    """Paged: the value of the token before."""

    @staticmethod
    def dense(value):
        return torch.cat([value[:, :1], value[:, :-1]], 1)

    @property
    def spec(self):
        return CacheSpec(4 * self.shape.kv_heads * self.shape.head_dim, window=2, page_format="toy")

    def new_pages(self, count):
        return [torch.zeros(count, PAGE_SIZE, self.shape.kv_heads, self.shape.head_dim)]

    def forward(self, call, batch):
        (values,), before = self.pages, (batch.positions - 1).clamp(min=0)
        values.flatten(0, 1)[batch.slot_mapping[self.group]] = call.value
        pages = batch.page_tables[self.group][owners(batch).argmax(1), before // PAGE_SIZE]
        return values[pages, before % PAGE_SIZE]


class Mixer(nn.Module):
    def __init__(self, attention, dense):
        super().__init__()
        self.v_proj, self.o_proj, self.dense = attention.v_proj, attention.o_proj, dense

    def forward(self, hidden_states, attend=None, **_):
        value = self.v_proj(hidden_states).unflatten(-1, (2, 16))
        if attend is None:
            mixed = self.dense(value)
        else:
            mixed = attend(AttentionCall(1, value[0], value[0], value[0], 1.0, 0, 0.0, None))[None]
        return self.o_proj(mixed.flatten(2).repeat(1, 1, 2)), None


def toy_model(kind):
    module = random_model()
    # With few tokens to choose from, some n-gram drafts are accepted.
    module.lm_head.weight.data[:3] = module.lm_head.weight.data[9:] = 0
    module.config.layer_types = ["full_attention", "linear_attention"]
    layer = module.model.layers[1]
    layer.self_attn = Mixer(layer.self_attn, kind.dense)
    return module


@torch.no_grad()
def greedy(module, prompt, count):
    tokens = prompt.tolist()
    while len(tokens) < len(prompt) + count and tokens[-1] != END:
        tokens.append(int(module(torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax()))
    return tokens[len(prompt) :]


@pytest.fixture(params=[RunningMean, TokenShift])
def kind(request, monkeypatch):
    monkeypatch.setitem(CACHE_KINDS, "linear_attention", request.param)
    return request.param


@pytest.mark.parametrize(("overlap", "recorder"), [(False, None), (True, Tape)])
def test_a_toy_cache_is_right_through_chunks_drafts_prefixes_and_preemption(
    kind, overlap, recorder
):
    module = toy_model(kind)
    speed = {"max_num_seqs": 4, "max_num_batched_tokens": 24, "num_speculative_tokens": 3}
    memory = 12 * 16 * 256 + 4 * 1156 if kind is RunningMean else 12 * 16 * (256 + 128)
    engine = real_engine(
        module, overlap=overlap, recorder=recorder, kv_cache_memory_bytes=memory, **speed
    )
    samples = complete(allow_preemption(engine), PROMPTS, 40, temperature=0)
    assert tokens_of(samples) == [greedy(module, prompt, 40) for prompt in PROMPTS]
    assert engine.capacity.pages == 12 and engine.preemptions
    assert 0 < engine.counts.accepted < engine.counts.drafts
    assert any(sample.cached_tokens for sample in samples) == (kind is TokenShift)
    assert bool(len(engine.runner.ctx.graphs)) == overlap


def test_the_memory_plan_asks_the_kind(kind):
    skeleton = build_skeleton(toy_model(kind).config, torch.float32)
    attention, toy = measure_footprint(skeleton, 1, FULL_PRECISION).caches
    assert (attention.token_bytes, attention.slot_bytes) == (256, 0)
    assert (toy.token_bytes, toy.slot_bytes) == ((0, 1156) if kind is RunningMean else (128, 0))


def test_without_its_kind_the_model_is_refused():
    with pytest.raises(Refusal, match="it has linear_attention layers"):
        paged(toy_model(TokenShift))
