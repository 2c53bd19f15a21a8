import gc
import multiprocessing
import os
import shlex
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

# Before Triton is first imported. Real GPUs are the job of `make gpu-check`.
os.environ["TRITON_INTERPRET"] = "1"

from command import PROMPTS
from quick_interpreter import speed_up
from random_models import random_model, save_model

speed_up()
LONGEST = ("slurm", "gpu_path", "amd_code", "budget", "ranks", "resuming", "exactly_once")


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


def child_process(setup=""):
    """Yields a function that makes a call in a process without Triton's interpreter."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, initializer=exec, initargs=(setup,)) as pool:
        with mock.patch.dict(os.environ, TRITON_INTERPRET="0", TRITON_DISABLE_LINE_INFO="1"):
            pool.submit(int).result()
        yield lambda *call, **options: pool.submit(*call, **options).result()


@pytest.fixture(scope="session")
def child():
    yield from child_process()


@pytest.fixture(scope="module")
def old_triton_child():
    """The same with Triton 3.6, which `make test` installs beside the environment's own."""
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
