import gc
import os
import shlex
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

# This must come before Triton is first imported. Only support/gpu.py reaches a real GPU.
os.environ["TRITON_INTERPRET"] = "1"

from command import PROMPTS, SUPPORT
from gpu import child_process, hide_gpus
from quick_interpreter import speed_up
from random_models import random_model, save_model

hide_gpus()
speed_up()
LONGEST = ("slurm", "gpu_path", "amd_code", "kernels", "scheduler", "supervisor", "ranks", "models")


def pytest_collection_modifyitems(items):
    """The longest files start first, so that the processes end together."""
    order = {f"test_{name}": number for number, name in enumerate(LONGEST)}
    items.sort(key=lambda item: order.get(item.path.stem, len(order)))
    # Each full collection would go through all that torch and transformers have imported.
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture(scope="session", autouse=True)
def cached_compiler(tmp_path_factory):
    """Each of the many engines that the tests start would compile the same C kernels."""
    command = [SUPPORT / "cached_cc.sh", tmp_path_factory.mktemp("cc")]
    os.environ["CC"] = f"{shlex.join(map(str, command))} {os.environ.get('CC', 'cc')}"


@pytest.fixture(scope="session")
def child():
    yield from child_process()


@pytest.fixture(scope="module")
def old_triton_child():
    """The same with Triton 3.6, which `make test-all` installs beside the environment's own."""
    folder = str(Path(sys.prefix, "triton-3.6"))
    yield from child_process(
        f"import sys; sys.path.insert(0, {folder!r}); "
        "import triton; assert triton.__version__.startswith('3.6.')"
    )


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("tiny"), random_model())


@pytest.fixture(scope="session")
def prompts(tmp_path_factory):
    path = tmp_path_factory.mktemp("prompts") / "prompts.parquet"
    pq.write_table(pa.table({"id": range(len(PROMPTS)), "prompt": PROMPTS}), path)
    return path
