# Long reasoning with Qwen3 32B, on groups of MI250X dies.
# batchgen submit --job jobs/qwen3-32b-mi250x.yaml --account YOUR_PROJECT
site: frontier
gpu: mi250x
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
tensor-parallel-size: 4
