# Grades the output of jobs/solutions.yaml. A real job needs a far stronger model than this.
input: solutions
output: judged
model: HuggingFaceTB/SmolLM2-360M-Instruct
prompt-template: |-
  Check a solution against the known answer. Reply in JSON, with a short "reason" and then whether it is "correct".

  Problem: {{ problem }}
  Known answer: {{ answer }}
  Solution: {{ completion }}
json-schema: jobs/verdict.schema.json
max-tokens: 256
temperature: 0
