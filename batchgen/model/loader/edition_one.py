"""The weights of a job that the first release began.

That release had transformers load a dense model on one rank. With FP8, experts or several ranks it
read every safetensors file in the folder, and ignored a stored output layer that the config ties.
"""

import re

import torch

from batchgen.errors import Refusal
from batchgen.model.adapter import ADAPTER_CONFIG
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.loader.files import Location, list_tensors, open_tensors
from batchgen.model.loader.formats import stored_format

# As they were in that release.
EXPERT_TYPES = {"mixtral", "qwen3_moe", "gpt_oss"}
FUSED_TYPES = {"llama", "mistral", "qwen2", "qwen3", *EXPERT_TYPES}


def reads_every_file(checkpoint: Checkpoint, quantize: bool) -> bool:
    """Whether the job began with the weights of `locate`, whatever its -tp was."""
    config = checkpoint.config
    streamed = quantize or stored_format(config) or config.model_type in EXPERT_TYPES
    return checkpoint.edition == 1 and bool(streamed)


def locate(checkpoint: Checkpoint) -> dict[str, Location]:
    def plain(name: str) -> str:
        return re.sub(r"^((language_)?model\.)+", "", name).replace(".block_sparse_moe.", ".mlp.")

    names = checkpoint.names
    weights, locations = {plain(name): name for name in names.weights}, {}
    decoder = names.embedding.removesuffix(plain(names.embedding))
    for path in checkpoint.base.safetensors:
        for key in open_tensors(path):
            locations[weights.get(plain(key)) or decoder + plain(key)] = Location(path, key)
    if names.tied:
        locations.pop(names.head, None)
    return locations


def weights_are_unknown(checkpoint: Checkpoint, quantize: bool) -> bool:
    """Whether the job's weights depended on something that it did not record, such as -tp."""
    if checkpoint.edition != 1 or checkpoint.dummy or reads_every_file(checkpoint, quantize):
        return False
    # Where PEFT was installed, transformers applied an adapter, which only its own layers ran.
    has_adapter = (checkpoint.folder / ADAPTER_CONFIG).exists()
    if has_adapter and checkpoint.config.model_type not in FUSED_TYPES:
        return True
    names = checkpoint.names
    ours = names.locate(list_tensors(checkpoint.weight_files))
    try:
        theirs = locate(checkpoint)
    except Refusal:  # With a damaged file among them, only one rank could run.
        return False
    if any(theirs[name] != ours.get(name) for name in theirs.keys() & names.weights.keys()):
        return True
    if not (names.tied and names.head in ours and names.embedding in ours):
        return False
    pair = (ours[name] for name in (names.head, names.embedding))
    return not torch.equal(*(open_tensors(path)[key].float() for path, key in pair))
