"""The many ways in which a model is saved, and adapters that the real PEFT trains and loads."""

import json
import random
import shutil
import warnings
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from checkpoints import busy_model
from random_models import save_model

INDEX, EMBEDDING, HEAD = (
    "model.safetensors.index.json",
    "model.embed_tokens.weight",
    "lm_head.weight",
)


def edit_json(path, **values):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | values))


def write(path, tensors, zipped=True):
    path.parent.mkdir(exist_ok=True)
    tensors = {key: tensor.clone() for key, tensor in tensors.items()}
    if path.suffix == ".bin":
        torch.save(tensors, path, _use_new_zipfile_serialization=zipped)
    else:
        save_file(tensors, path, {"format": "pt"})


def older(tensors):
    """As an earlier step of the same training: within a few percent."""
    return {
        k: (t.float() * (1 + 0.02 * torch.randn(t.shape))).to(t.dtype) for k, t in tensors.items()
    }


def shards(folder, tensors, name="model-{}.safetensors", index=INDEX, count=3):
    """Return each file's tensors."""
    keys = random.sample(sorted(tensors), len(tensors))
    files = {name.format(n): {key: tensors[key] for key in keys[n::count]} for n in range(count)}
    for file, held in files.items():
        write(folder / file, held)
    if index:
        owners = {key: file for file, held in files.items() for key in held}
        (folder / index).write_text(json.dumps({"metadata": {}, "weight_map": owners}))
    return files


def single(folder, tensors, name="model.safetensors", **options):
    write(folder / name, tensors, **options)


def beside(right, *stale):
    def save(folder, tensors):
        for layout in stale:
            layout(folder, older(tensors))
        right(folder, tensors)

    return save


def repeated(folder, tensors):
    """The first and the last shard also have other values for the middle one's tensors."""
    first, middle, last = shards(folder, tensors).items()
    for number, (file, held) in enumerate((first, last)):
        write(folder / file, held | older(dict(list(middle[1].items())[number::2])))


def misplaced(folder, tensors):
    first, second, _ = shards(folder, tensors)
    for old, new in ((first, "spare"), (second, first), ("spare", second)):
        (folder / old).rename(folder / new)


def named_in_config(layout, name):
    def save(folder, tensors):
        layout(folder, tensors)
        edit_json(folder / "config.json", transformers_weights=name)

    return save


pickled_shards = partial(shards, name="pytorch_model-{}.bin", index="pytorch_model.bin.index.json")
LAYOUTS = {
    "one file": single,
    "shards": shards,
    "one file beside an index": beside(single, shards),
    "stale shards": beside(shards, partial(shards, name="stale-{}.safetensors", index=None)),
    "a tensor in two shards": repeated,
    "shards other than the index says": misplaced,
    "shards in a subfolder": partial(shards, name="weights/[{}].safetensors"),
    "shards called consolidated": partial(shards, name="consolidated-{}.safetensors"),
    "a consolidated copy": beside(shards, partial(single, name="consolidated.safetensors")),
    "a file named in the config": beside(
        named_in_config(partial(single, name="best.safetensors"), "best.safetensors"), single
    ),
    "an index named in the config": beside(
        named_in_config(
            partial(shards, name="best-{}.safetensors", index="best.safetensors.index.json"),
            "best.safetensors.index.json",
        ),
        single,
    ),
    "a pickle": partial(single, name="pytorch_model.bin"),
    "an old pickle": partial(single, name="pytorch_model.bin", zipped=False),
    "pickled shards beside a stray file": beside(
        pickled_shards, partial(single, name="ema.safetensors")
    ),
    "a stale pickle": beside(shards, partial(single, name="pytorch_model.bin")),
}
TIES = {
    "untied": lambda t: t,
    "embedding only": lambda t: {k: v for k, v in t.items() if k != HEAD},
    "head only": lambda t: {k: v for k, v in t.items() if k != EMBEDDING},
    "both alike": lambda t: t | {HEAD: t[EMBEDDING]},
    "both different": lambda t: t,
}
DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn)
KEYS = {
    "as saved": lambda t: t,
    "no prefix": lambda t: {k.removeprefix("model."): v for k, v in t.items()},
    "a second prefix": lambda t: {k if ".experts." in k else f"model.{k}": v for k, v in t.items()},
    "two keys for a weight": lambda t: (
        t | {k.removeprefix("model."): v for k, v in older(t).items() if "norm" in k}
    ),
    "unused tensors": lambda t: t | {"model.layers.9.mlp.up_proj.weight": torch.ones(2, 2)},
}
FAMILIES = ("llama", "qwen2", "gemma2", "mixtral", "qwen3_moe", "gpt_oss", "qwen3")


def describe(seed):
    layout, tie = list(LAYOUTS)[seed % len(LAYOUTS)], list(TIES)[(seed + seed // 15) % len(TIES)]
    return FAMILIES[seed % len(FAMILIES)], layout, tie, list(KEYS)[(seed + seed // 5) % len(KEYS)]


def save_somehow(folder, seed):
    """Return the model that transformers loads from the folder."""
    family, layout, tie, keys = describe(seed)
    random.seed(seed)
    save_model(folder, busy_model(family, seed=seed, tie_word_embeddings=False))
    tensors = {k: t.clone() for k, t in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    edit_json(folder / "config.json", tie_word_embeddings=tie != "untied")
    tensors = KEYS[keys](TIES[tie](tensors))
    if seed % 2:
        dtypes = DTYPES[:-1] if "old pickle" in layout else DTYPES
        tensors = {key: tensor.to(random.choice(dtypes)) for key, tensor in tensors.items()}
    LAYOUTS[layout](folder, tensors)
    return by_transformers(folder)


def by_transformers(folder):
    module, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"]
    return module


def save_adapter(folder, base, start=None, vocab=None, **options):
    """Train an adapter by adding noise. Return PEFT's unmerged model, loaded again from `folder`.

    `start` makes the base's module, where transformers can't load it from `base`.
    """
    from peft import LoraConfig, PeftModel, get_peft_model

    def base_module():
        module = start() if start else by_transformers(base)
        if vocab:
            module.resize_token_embeddings(vocab, mean_resizing=False)
        return module

    with warnings.catch_warnings(action="ignore"):
        torch.manual_seed(1)
        config = LoraConfig(**{"r": 4, "lora_alpha": 6, "task_type": "CAUSAL_LM"} | options)
        trained = get_peft_model(base_module(), config)
        for weight in trained.parameters():
            weight.data += weight.requires_grad * 0.1 * torch.randn_like(weight)
        trained.save_pretrained(folder)
        edit_json(folder / "adapter_config.json", base_model_name_or_path=str(base))
        return PeftModel.from_pretrained(base_module(), folder).eval()


class FakeHub:
    """Stands in for `snapshot_download`, and filters files with huggingface_hub's own function."""

    def __init__(self, root, monkeypatch):
        self._root, self.downloaded = root, []
        monkeypatch.setattr("batchgen.model.repository.snapshot_download", self._download)
        self._heads = {}

    def commit(self, name, commit):
        """The folder for a commit's files. It becomes the head of the main branch."""
        self._heads[name] = commit
        (folder := self._root / "hub" / name / commit).mkdir(parents=True)
        return folder

    def _download(self, name, revision, allow_patterns, ignore_patterns):
        from huggingface_hub.utils import filter_repo_objects

        commit = revision or self._heads.get(name, "")
        if not (commit and (source := self._root / "hub" / name / commit).is_dir()):
            raise OSError("Repository not found")
        files = [path.relative_to(source).as_posix() for path in source.rglob("*.*")]
        patterns = {"allow_patterns": allow_patterns, "ignore_patterns": ignore_patterns}
        (snapshot := self._root / "cache" / name / commit).mkdir(parents=True, exist_ok=True)
        for file in filter_repo_objects(files, **patterns):
            if not (snapshot / file).exists():
                (snapshot / file).parent.mkdir(exist_ok=True)
                shutil.copy(source / file, snapshot / file)
                self.downloaded.append(file)
        return str(snapshot)
