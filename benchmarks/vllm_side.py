"""vLLM's half of beside_vllm.py. It runs in vLLM's own environment, without batchgen."""

import json
import os
import sys
import time
from pathlib import Path

import torch

# No usage reports, and no socket beyond this machine.
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
# On a CPU it would otherwise keep a core for its scheduler, in a process of its own.
EVERY_CORE = {"VLLM_CPU_NUM_OF_RESERVED_CPU": "0", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}


def main(task_file: str, setting: str) -> None:
    started, task = time.perf_counter(), json.loads(Path(task_file).read_bytes())
    os.environ.update(ENVIRONMENT | ({} if torch.cuda.device_count() else EVERY_CORE))
    from vllm import LLM, SamplingParams

    context = max(map(len, task["prompts"])) + task["sampling"]["max_tokens"]
    engine = LLM(task["model"], **{"max_model_len": context} | json.loads(setting))

    def count_tokens(prompts: list[list[int]], **changes: int) -> int:
        sampling = SamplingParams(**task["sampling"] | changes)
        done = engine.generate([{"prompt_token_ids": p} for p in prompts], sampling, use_tqdm=False)
        return sum(len(request.outputs[0].token_ids) for request in done)

    count_tokens([[100 + row] * 8 for row in range(8)], max_tokens=4)
    ready = time.perf_counter()
    tokens = count_tokens(task["prompts"])
    speed = tokens / (time.perf_counter() - ready)
    figures = {"output_tokens": tokens, "output_tokens_per_s": speed}
    print(json.dumps(figures | {"start_up_seconds": ready - started}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
