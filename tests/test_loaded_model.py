"""`batchgen.load` keeps its worker process, and the model in it, between calls."""

import psutil
import pytest

import batchgen
from command import PROMPTS, ids, run

FLAGS = {"device": "cpu", "dtype": "float32", "max_tokens": 24, "token_ids": True}
CALLS = [
    {"temperature": 0.8},
    {"temperature": 0, "stop": "e"},
    {"temperature": 0.8, "regex": "[a-c]{5}", "max_model_len": 200},
    {"temperature": 0.8, "seed": 1, "repetition_penalty": 1.3},
]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_calls_share_one_load_and_give_a_fresh_job_s_text(
    ranks, tiny, prompts, tmp_path, capfd, monkeypatch
):
    before = set(psutil.Process().children(recursive=True))
    with batchgen.load(tiny, tensor_parallel_size=ranks, **FLAGS) as llm:
        found = [ids(llm.generate(PROMPTS, **flags)) for flags in CALLS]
        with pytest.raises(batchgen.Refusal, match="no such column"):
            llm.generate(PROMPTS, prompt_template="{{ text }}")
        with pytest.raises(batchgen.Refusal, match="not those that were loaded"):
            llm.generate(PROMPTS, max_num_seqs=2)
        monkeypatch.chdir(tmp_path)
        assert batchgen.status(llm.run(prompts, "here", **CALLS[-1]))["complete"]
        log = capfd.readouterr().err
        # The first two calls need no other sampler than the load's, and the last two share one.
        assert (log.count(f"Loading {tiny}"), log.count("the KV cache holds")) == (1, 3)

        for child in set(psutil.Process().children()) - before:
            child.kill()
            psutil.wait_procs([child])
        assert ids(llm.generate(PROMPTS, **CALLS[0])) == found[0]
    assert not {child for child in psutil.Process().children() if child.is_running()} - before
    with pytest.raises(batchgen.Refusal, match="closed"):
        llm.generate(PROMPTS)

    for number, flags in enumerate(CALLS):
        options = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        assert ids(run(tiny, prompts, tmp_path / f"{number}", *options)) == found[number]
