# Llama 3.3 70B in FP8, with a copy on each MI300X.
# batchgen submit --job jobs/llama-70b-mi300x.yaml --account YOUR_PROJECT
site: generic
gpu: mi300x
nodes: 1
time: 2:00:00

input: prompts/*.parquet
output: completions
model: meta-llama/Llama-3.3-70B-Instruct
draft-model: RedHatAI/Llama-3.3-70B-Instruct-speculator.eagle3
max-tokens: 2048
max-model-len: 8192
quantization: fp8
kv-cache-dtype: fp8
