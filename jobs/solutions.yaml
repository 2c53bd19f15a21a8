# Writes four solutions to each problem. jobs/judge.yaml then grades them.
input: jobs/problems.jsonl
output: solutions
model: HuggingFaceTB/SmolLM2-360M-Instruct
system-prompt: Solve the problem step by step, and end with the answer on a line of its own.
prompt-column: problem
n: 4
max-tokens: 384
temperature: 0.8
top-p: 0.95
stop-on-loop: true
