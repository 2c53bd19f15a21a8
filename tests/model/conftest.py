import pytest
import torch
from torch.testing._internal.distributed.fake_pg import FakeStore
from triton.runtime.interpreter import InterpretedFunction

from batchgen.distributed.group import Ranks
from meta_steps import META


@pytest.fixture
def ranks(request, monkeypatch):
    """Rank 0 of a group whose collectives, like the kernels, do nothing."""
    monkeypatch.setattr(InterpretedFunction, "run", lambda *arguments, **options: None)
    monkeypatch.setattr("batchgen_kernels.chips.chip_name", lambda: "gfx942")
    torch.distributed.init_process_group(
        "fake", rank=0, world_size=request.param, store=FakeStore()
    )
    yield Ranks(0, request.param, META)
    torch.distributed.destroy_process_group()
