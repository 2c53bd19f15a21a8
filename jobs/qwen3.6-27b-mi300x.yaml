# Reasoning with Qwen3.6 27B in FP8, a copy on each MI300X. It drafts with its own MTP head.
# batchgen submit --job jobs/qwen3.6-27b-mi300x.yaml --account YOUR_PROJECT
site: generic
gpu: mi300x
nodes: 1
time: 2:00:00

input: prompts/*.parquet
output: completions
model: Qwen/Qwen3.6-27B
reasoning: true
max-tokens: 16384
max-model-len: 24576
stop-on-loop: true
quantization: fp8
kv-cache-dtype: fp8
