# Llama 3.3 70B in bfloat16, on groups of four MI250X dies.
# batchgen submit --job jobs/llama-70b-mi250x.yaml --account YOUR_PROJECT
site: frontier
gpu: mi250x
nodes: 1
time: 2:00:00

input: prompts/*.parquet
output: completions
model: meta-llama/Llama-3.3-70B-Instruct
draft-model: RedHatAI/Llama-3.3-70B-Instruct-speculator.eagle3
max-tokens: 2048
max-model-len: 8192
tensor-parallel-size: 4
