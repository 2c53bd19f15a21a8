# Rewrites web text as clear prose. Run it from the repository's root:
#   batchgen run --job jobs/rephrase.yaml
#   batchgen export rephrased rephrased-dataset --form text
input: jobs/documents
output: rephrased
model: HuggingFaceTB/SmolLM2-360M-Instruct
split-tokens: 300
# The instructions come first, so that all rows share their KV pages.
prompt-template: |-
  Rewrite the passage below in clear, plain English, as an encyclopedia would. Keep every fact, add none, and reply with the rewritten passage alone.

  {{ text }}
max-tokens: 512
temperature: 0.7
top-p: 0.9
stop-on-loop: true
