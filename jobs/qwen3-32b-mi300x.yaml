# Long reasoning with Qwen3 32B in FP8, with a copy on each MI300X.
# batchgen submit --job jobs/qwen3-32b-mi300x.yaml --account YOUR_PROJECT
site: generic
gpu: mi300x
nodes: 1
time: 2:00:00

input: prompts/*.parquet
output: completions
model: Qwen/Qwen3-32B
draft-model: RedHatAI/Qwen3-32B-speculator.eagle3
reasoning: true
max-tokens: 16384
max-model-len: 24576
stop-on-loop: true
quantization: fp8
kv-cache-dtype: fp8
