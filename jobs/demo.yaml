# batchgen run --job jobs/demo.yaml
input: jobs/prompts.parquet
output: demo-completions
model: HuggingFaceTB/SmolLM2-135M-Instruct
max-tokens: 128
temperature: 0.8
top-p: 0.95
n: 2
