# Reasoning with Qwen3.6 27B, on pairs of MI250X dies. It drafts with its own MTP head.
# batchgen submit --job jobs/qwen3.6-27b-mi250x.yaml --account YOUR_PROJECT
site: lumi
gpu: mi250x
nodes: 1
time: 2:00:00

input: prompts/*.parquet
output: completions
model: Qwen/Qwen3.6-27B
reasoning: true
max-tokens: 16384
max-model-len: 24576
stop-on-loop: true
tensor-parallel-size: 2
