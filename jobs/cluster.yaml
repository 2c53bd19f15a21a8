# batchgen submit --job jobs/cluster.yaml --account YOUR_PROJECT
# `batchgen run --job` takes the same file, and passes over the first three keys.
site: frontier
nodes: 8
time: 2:00:00

input: prompts/*.parquet
output: completions
model: Qwen/Qwen3.5-9B
max-tokens: 4096
max-model-len: 8192
# Stop early if over a fifth of the first thousand samples reach max-tokens.
max-truncated-share: 0.2
