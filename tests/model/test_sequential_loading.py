"""How weights reach a GPU. The same code runs here on the CPU, with a buffer that is not pinned."""

import json
import os
import weakref
from collections import defaultdict
from itertools import accumulate, pairwise
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, LlamaForCausalLM

from batchgen.distributed.group import SINGLE_RANK, Ranks
from batchgen.drafters.eagle3_checkpoint import HeadCheckpoint
from batchgen.errors import Refusal
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.experts import Experts
from batchgen.model.linear import Projection
from batchgen.model.loader import sequential
from batchgen.model.loader.load import load_weights
from batchgen.model.loader.sequential import ReadAhead, SequentialReader, list_entries
from batchgen.model.loader.skeleton import build_skeleton
from batchgen.model.loader.tensors import StoredTensors
from batchgen_kernels import REFERENCE
from checkpoints import CPU, WIDE, busy_model, save_fp8, save_mxfp4
from random_models import LLAMA_3_70B, random_model, save_model, vision_model

BUFFER, META, SECOND_OF_TWO = 4099, torch.device("meta"), Ranks(1, 2)


def record_reads(monkeypatch, read=os.preadv):
    """For each file, by its inode, the start and the size of each read."""
    reads = defaultdict(list)

    def recorded(descriptor, buffers, offset):
        count = read(descriptor, buffers, offset)
        reads[os.fstat(descriptor).st_ino].append((offset, count))
        return count

    monkeypatch.setattr(os, "preadv", recorded)
    return reads


def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(sequential, "reads_sequentially", lambda device: True)
    monkeypatch.setattr(sequential, "BUFFER_BYTES", BUFFER)
    return record_reads(monkeypatch)


def data_span(file):
    with file.open("rb") as opened:
        return 8 + int.from_bytes(opened.read(8), "little"), file.stat().st_size


def assert_read_once_in_order(reads, folder):
    files = list(Path(folder).glob("*.safetensors"))
    assert len(reads) == len(files)
    for file in files:
        start, stop = data_span(file)
        offsets, sizes = zip(*reads[file.stat().st_ino], strict=True)
        assert list(accumulate(sizes, initial=start)) == [*offsets, stop] and max(sizes) <= BUFFER


def weights_of(folder, dtype=torch.float32, ranks=SINGLE_RANK, quantize=False):
    module = load_weights(Checkpoint(str(folder)), dtype, CPU, REFERENCE, ranks, quantize)
    weights = dict(module.named_parameters()) | dict(module.named_buffers())
    for name, child in module.named_modules():
        matrices = [child.matrix] if isinstance(child, Projection) else []
        for number, matrix in enumerate(child.matrices if isinstance(child, Experts) else matrices):
            weights[f"{name}.{number}"] = [t for t in matrix if torch.is_tensor(t)]
    return type(module).__name__, weights


def assert_same(found, expected):
    assert found[0] == expected[0]
    torch.testing.assert_close(found[1], expected[1], rtol=0, atol=0)


@pytest.mark.parametrize(
    "build",
    [
        lambda: busy_model(tie_word_embeddings=True),
        lambda: busy_model("gpt2"),
        lambda: busy_model("olmoe", num_experts=4, num_experts_per_tok=2),
        vision_model,
    ],
    ids=["tied", "renamed", "stacked by transformers", "with a vision tower"],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_whole_model_is_read_in_order_in_full_buffers(build, dtype, tmp_path, monkeypatch):
    build().save_pretrained(tmp_path, max_shard_size="150KB")
    expected, reads = weights_of(tmp_path, dtype), as_on_a_gpu(monkeypatch)
    assert_same(weights_of(tmp_path, dtype), expected)
    assert_read_once_in_order(reads, tmp_path)
    assert len(reads) > 1 and {size for each in reads.values() for _, size in each[:-1]} == {BUFFER}


def test_weights_that_stay_in_float32_are_not_rounded_on_the_way(tmp_path, monkeypatch):
    monkeypatch.setattr(LlamaForCausalLM, "_keep_in_fp32_modules_strict", ["lm_head"])
    (module := busy_model()).save_pretrained(tmp_path)
    as_on_a_gpu(monkeypatch)
    _, weights = weights_of(tmp_path, torch.bfloat16)
    assert torch.equal(weights["lm_head.weight"], module.lm_head.weight)
    assert weights["model.norm.weight"].dtype == torch.bfloat16


def test_a_preloaded_weight_stays_on_its_device_and_is_held_once(tiny):
    stored = StoredTensors(Checkpoint(tiny), torch.bfloat16, META, False).state_dict()
    weight = stored["model.norm.weight"][...].to(device="cpu", dtype=torch.bfloat16)
    assert (weight.device, weight.dtype) == (META, torch.bfloat16)
    reference, weight = weakref.ref(weight), None
    assert reference() is None


def test_only_the_files_that_transformers_would_load_are_read(tmp_path, monkeypatch):
    busy_model().save_pretrained(tmp_path, max_shard_size="150KB")
    save_file({"model.norm.weight": torch.zeros(64)}, tmp_path / "stale.safetensors")
    expected, _ = weights_of(tmp_path), as_on_a_gpu(monkeypatch)
    assert_same(weights_of(tmp_path), expected)


def test_a_pickled_checkpoint_still_loads(tmp_path, monkeypatch):
    (module := busy_model()).config.save_pretrained(tmp_path)
    torch.save(module.state_dict(), tmp_path / "pytorch_model.bin")
    as_on_a_gpu(monkeypatch)
    assert torch.equal(weights_of(tmp_path)[1]["lm_head.weight"], module.lm_head.weight)


@pytest.mark.parametrize("ranks", [SINGLE_RANK, SECOND_OF_TWO], ids=["alone", "a share"])
@pytest.mark.parametrize("form", ["quantised on load", "experts", "fp8", "mxfp4"])
def test_a_streamed_model_is_read_in_order(form, ranks, tmp_path, monkeypatch):
    if form == "fp8":
        save_fp8(tmp_path, busy_model(**WIDE), "block")
    elif form == "mxfp4":
        save_mxfp4(tmp_path, busy_model("gpt_oss"))
    else:
        module = busy_model("mixtral" if form == "experts" else "llama")
        module.save_pretrained(tmp_path, max_shard_size="150KB")
    options = {"ranks": ranks, "quantize": form == "quantised on load"}
    expected, reads = weights_of(tmp_path, **options), as_on_a_gpu(monkeypatch)
    assert_same(weights_of(tmp_path, **options), expected)
    assert_read_once_in_order(reads, tmp_path)


def test_with_no_room_to_read_ahead_the_weights_are_the_same(tmp_path, monkeypatch):
    save_model(tmp_path, busy_model(tie_word_embeddings=True))
    expected, _ = weights_of(tmp_path, ranks=SECOND_OF_TWO), as_on_a_gpu(monkeypatch)
    monkeypatch.setattr(sequential, "READ_AHEAD_BYTES", 0)
    assert_same(weights_of(tmp_path, ranks=SECOND_OF_TWO), expected)


def test_tensors_that_are_never_asked_for_do_not_pile_up(tmp_path, monkeypatch):
    tensors = {f"{number:03}": torch.full((256,), float(number)) for number in range(200)}
    save_file(tensors, file := tmp_path / "model.safetensors")
    as_on_a_gpu(monkeypatch)
    monkeypatch.setattr(sequential, "READ_AHEAD_BYTES", 10_000)
    alive, read = weakref.WeakValueDictionary(), SequentialReader.read

    def tracked(reader, run):
        return ((e, alive.setdefault(id(t), t)) for e, t in read(reader, run))

    monkeypatch.setattr(SequentialReader, "read", tracked)
    files = ReadAhead([file], CPU)
    for name in [*list(tensors)[::5], "001", "000"]:
        assert torch.equal(files.get(file, name), tensors[name])
        assert 0 < 1024 * len(alive) <= 10_000 + BUFFER


def save_hollow_70b(folder):
    """Files of up to 5 GB with Llama 3 70B's headers, laid out as published, and no data."""
    config = AutoConfig.for_model("llama", **LLAMA_3_70B | {"num_hidden_layers": 12})
    config.save_pretrained(folder)
    shards = [{}]
    for name, weight in build_skeleton(config, torch.bfloat16).state_dict().items():
        if sum(w.nbytes for w in shards[-1].values()) + weight.nbytes > 5e9:
            shards.append({})
        shards[-1][name] = weight
    for number, shard in enumerate(shards):
        ends = list(accumulate((shard[name].nbytes for name in sorted(shard)), initial=0))
        header = {
            name: {"dtype": "BF16", "shape": shard[name].shape, "data_offsets": span}
            for name, span in zip(sorted(shard), pairwise(ends), strict=True)
        }
        text = json.dumps(header).encode()
        with (folder / f"model-{number:02}.safetensors").open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(file.tell() + ends[-1])


def test_a_rank_of_a_70b_model_reads_each_byte_once_and_seldom_seeks(tmp_path, monkeypatch):
    save_hollow_70b(tmp_path)
    reads = record_reads(monkeypatch, lambda descriptor, buffers, offset: len(buffers[0]))
    load_weights(Checkpoint(str(tmp_path)), torch.bfloat16, META, REFERENCE, Ranks(3, 8))
    every = [read for file in reads.values() for read in file]
    seeks = sum(sum(a) != b[0] for file in reads.values() for a, b in pairwise(file))
    stored = sum(stop - start for start, stop in map(data_span, tmp_path.glob("*.safetensors")))
    assert sum(size for _, size in every) == stored > 24e9
    assert stored / len(every) > 50e6 and max(size for _, size in every) <= 2**26
    assert seeks <= len(reads)


def test_every_dtype_and_odd_shape_arrives_even_in_short_reads(tmp_path, monkeypatch):
    noise = torch.randint(2, (3, 40), dtype=torch.uint8)
    dtypes = (torch.bool, torch.int64, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2)
    tensors = {str(dtype): noise.clone().view(dtype) for dtype in dtypes}
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.ones(0, 3)}
    save_file(tensors, file := tmp_path / "model.safetensors")
    read = os.preadv
    record_reads(monkeypatch, lambda fd, buffers, offset: read(fd, [buffers[0][:7]], offset))
    found = {entry.name: t for entry, t in SequentialReader(CPU).read(list_entries(file))}
    torch.testing.assert_close(found, tensors, rtol=0, atol=0)


def test_a_file_that_shrinks_while_it_is_read_is_refused(tmp_path):
    save_file({"weight": torch.ones(99)}, file := tmp_path / "model.safetensors")
    entries = list_entries(file)
    os.truncate(file, entries[0].stop - 1)
    with pytest.raises(Refusal, match="became shorter"):
        list(SequentialReader(CPU).read(entries))


@pytest.mark.parametrize("ranks", [SINGLE_RANK, SECOND_OF_TWO], ids=["whole", "streamed"])
@pytest.mark.parametrize("damage", ["missing", "misshapen", "truncated", "no file"])
def test_a_damaged_checkpoint_is_refused_as_on_the_cpu(damage, ranks, tmp_path, monkeypatch):
    random_model().save_pretrained(tmp_path, max_shard_size="150KB")
    file = sorted(tmp_path.glob("*.safetensors"))[1]
    (name, _), *others = ((name, t.clone()) for name, t in load_file(file).items())
    if damage == "truncated":
        os.truncate(file, file.stat().st_size - 1)
    elif damage == "no file":
        file.unlink()
    else:
        save_file(dict(others) | ({name: torch.ones(3)} if damage == "misshapen" else {}), file)
    with pytest.raises(Refusal) as mapped:
        weights_of(tmp_path, ranks=ranks)
    as_on_a_gpu(monkeypatch)
    with pytest.raises(Refusal) as ours:
        weights_of(tmp_path, ranks=ranks)
    # The sequential path names the file, where transformers names only its folder.
    found, expected = (str(e.value).replace(f"in {file}", f"in {tmp_path}") for e in (ours, mapped))
    assert found == expected


def test_an_eagle3_head_is_read_in_order(tiny, tmp_path, monkeypatch):
    config = json.loads(Path(tiny, "config.json").read_text())
    config |= {"num_hidden_layers": 1, "eagle_aux_hidden_state_layer_ids": [0]}
    weights = {"fc.weight": torch.randn(64, 64), "d2t": torch.arange(9)}
    save_file(weights, tmp_path / "model.safetensors")
    head, reads = HeadCheckpoint(str(tmp_path), config, Checkpoint(tiny)), as_on_a_gpu(monkeypatch)
    torch.testing.assert_close(head.read_weights(CPU), weights, rtol=0, atol=0)
    assert_read_once_in_order(reads, tmp_path)


def test_the_cpu_maps_its_files_and_copies_nothing_through_a_buffer(tiny, monkeypatch):
    reads = record_reads(monkeypatch)
    assert weights_of(tiny) and weights_of(tiny, quantize=True) and not reads
