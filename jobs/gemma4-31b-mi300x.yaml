# Gemma 4 31B in FP8 with its assistant, with a copy on each MI300X.
# batchgen submit --job jobs/gemma4-31b-mi300x.yaml --account YOUR_PROJECT
site: generic
gpu: mi300x
nodes: 1
time: 2:00:00

input: prompts/*.parquet
output: completions
model: google/gemma-4-31B-it
draft-model: google/gemma-4-31B-it-assistant
max-tokens: 2048
max-model-len: 16384
quantization: fp8
kv-cache-dtype: fp8
