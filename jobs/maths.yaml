# Samples solutions until one is right, and pairs it with a wrong one for DPO.
# The dataset is then in maths/dataset.
input: jobs/problems.jsonl
output: maths
model: HuggingFaceTB/SmolLM2-360M-Instruct
stages:
  - name: solved
    rollout: jobs/maths.py:solve
    max-tokens: 160
    temperature: 0.8
export:
  form: preference
  where: solved.rejected IS NOT NULL
  user: problem
  assistant: solved.chosen
  rejected: solved.rejected
