"""Carries what an engine has learned about costs and drafts from one run of a job to the next.

It changes only the speed, so a file that can't be written or read is never an error.
"""

import logging
import uuid
from dataclasses import replace
from zipfile import BadZipFile

import numpy as np
import torch

import batchgen
from batchgen.device.backend import Backend
from batchgen.runtime.builder import DeviceEngine
from batchgen.settings import SpeedSettings
from batchgen.store.folder import LEARNED, RoundFolder

log = logging.getLogger(__name__)


class Learned:
    """The file holds only for the same release, kind of device and speed settings."""

    def __init__(
        self, folder: RoundFolder, engine: DeviceEngine, backend: Backend, speed: SpeedSettings
    ) -> None:
        self._folder, self._engine, self._path = folder, engine, folder.scratch / f"{LEARNED}.npz"
        self._key = f"{batchgen.__version__}, {backend}, {replace(speed, device='auto')}"

    def save(self) -> None:
        if not self._engine.runner.drafters:
            return
        buffers = {name: each.cpu().numpy() for name, each in self._engine.runner.learned().items()}
        arrays = {"key": np.array(self._key), **self._engine.budget.learned(), **buffers}
        temporary = self._path.with_suffix(f".{uuid.uuid4().hex}.tmp")
        try:
            with temporary.open("xb") as file:
                np.savez(file, **arrays)  # type: ignore[arg-type]
            temporary.replace(self._path)
        except OSError as error:
            log.info("The next run will learn its drafts and their costs anew: %s", error)
            self._folder.delete(temporary)

    @torch.inference_mode()
    def recall(self) -> None:
        try:
            # Each array has a checksum, which reading it tests.
            with self._path.open("rb") as file:
                arrays = dict(np.lib.npyio.NpzFile(file))
        except FileNotFoundError:
            return
        except (OSError, BadZipFile, EOFError, NotImplementedError, RuntimeError, ValueError):
            log.info("%s is damaged, so drafts and their costs are learned anew", self._path)
            return
        budget, buffers = self._engine.budget, self._engine.runner.learned()
        shapes = {name: tuple(each.shape) for name, each in (budget.learned() | buffers).items()}
        if str(arrays.pop("key", "")) == self._key and shapes == {
            name: np.shape(array) for name, array in arrays.items()
        }:
            budget.recall(arrays)
            for name, buffer in buffers.items():
                buffer.copy_(torch.from_numpy(arrays[name]))
            log.info("Drafts and their costs start from what the last run learned")
