# Llama 3.1 8B, with a copy on each MI300X.
# batchgen submit --job jobs/llama-8b-mi300x.yaml --account YOUR_PROJECT
site: generic
gpu: mi300x
nodes: 1
time: 2:00:00

input: prompts/*.parquet
output: completions
model: meta-llama/Llama-3.1-8B-Instruct
draft-model: RedHatAI/Llama-3.1-8B-Instruct-speculator.eagle3
max-tokens: 2048
max-model-len: 8192
