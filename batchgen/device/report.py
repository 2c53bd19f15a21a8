"""A step's results on the device, in one block that one copy brings to the host."""

import numpy as np
import torch

from batchgen.device.stage import Stage
from batchgen.device.transfer import Download, Layout
from batchgen.engine.plan import StepResult, Timing
from batchgen_kernels.step_state import Report


class ReportBuffer:
    def __init__(self, stage: Stage, drafters: int, logprobs: bool) -> None:
        slots, drafts = stage.capacity.slots, stage.capacity.drafts
        self._layout = Layout(
            {
                **dict.fromkeys(("counts", "verified", "source", "behind"), ((slots,), np.int32)),
                "tokens": ((slots, drafts + 1), np.int32),
                "confidence": ((slots, drafters, drafts), np.float32),
                **({"logprobs": ((slots, drafts + 1), np.float32)} if logprobs else {}),
            }
        )
        self._block = stage.buffers.zeros(self._layout.bytes, dtype=torch.uint8, watch=False)
        tensors = self._layout.tensors(self._block)
        stage.buffers.watched += tensors.values()
        self.report = Report(**tensors)

    def download(self) -> Download:
        return Download(self._block)

    def read(self, block: np.ndarray, timing: Timing) -> StepResult:
        return StepResult(timing=timing, **self._layout.arrays(block))
