# Gemma 4 31B with its assistant, on groups of MI250X dies.
# batchgen submit --job jobs/gemma4-31b-mi250x.yaml --account YOUR_PROJECT
site: lumi
gpu: mi250x
nodes: 1
time: 2:00:00

input: prompts/*.parquet
output: completions
model: google/gemma-4-31B-it
draft-model: google/gemma-4-31B-it-assistant
max-tokens: 2048
max-model-len: 16384
tensor-parallel-size: 4
