import gc
import os
import shlex
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

# Before Triton is first imported. Real GPUs are the job of `make gpu-check`.
os.environ["TRITON_INTERPRET"] = "1"

from command import PROMPTS
from quick_interpreter import speed_up
from random_models import random_model, save_model

speed_up()
LONGEST = ("slurm", "gpu_path", "budget", "ranks", "resuming", "exactly_once", "supervisor")


def pytest_collection_modifyitems(items):
    """The longest files start first, so that the processes end together."""
    places = {f"test_{name}": place for place, name in enumerate(LONGEST)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))
    # Each full collection would go through all that torch and transformers have imported.
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture(scope="session", autouse=True)
def cached_compiler(tmp_path_factory):
    """Each of the many engines that the tests start would compile the same C kernels."""
    command = [Path(__file__).with_name("cached_cc.sh"), tmp_path_factory.mktemp("cc")]
    os.environ["CC"] = f"{shlex.join(map(str, command))} {os.environ.get('CC', 'cc')}"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("tiny"), random_model())


@pytest.fixture(scope="session")
def prompts(tmp_path_factory):
    path = tmp_path_factory.mktemp("prompts") / "prompts.parquet"
    pq.write_table(pa.table({"id": range(len(PROMPTS)), "prompt": PROMPTS}), path)
    return path
