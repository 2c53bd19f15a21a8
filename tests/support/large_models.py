"""The memory plan of models at their real sizes."""

from types import SimpleNamespace

from transformers import AutoConfig

from batchgen.cluster.gpus import GPUS
from batchgen.model.experts import Experts
from batchgen.runtime.fit import Planner, Samples
from batchgen.settings import Precision, SpeedSettings


def planner(name, shape, gpu="mi300x", completion=1024, **precision):
    target = SimpleNamespace(config=AutoConfig.for_model(name, **shape), dummy=True)
    samples = Samples(512, completion, 512 + completion, 2**17)
    return Planner(target, SpeedSettings(), Precision(**precision), GPUS[gpu], samples)


def loaded_bytes(module):
    tensors = list(module.state_dict().values())
    tensors += [
        t for m in module.modules() if isinstance(m, Experts) for x in m.matrices for t in x
    ]
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)
