# From documents to a dataset of chats: ask, answer, judge, and keep the good ones.
# batchgen run --job jobs/qa.yaml
input: jobs/documents
output: qa
model: HuggingFaceTB/SmolLM2-360M-Instruct  # A real job needs a far stronger one.
split-tokens: 400
max-tokens: 100
stages:
  - name: question
    n: 4
    prompt-template: |-
      {{ text }}

      Write one short, simple quiz question about a fact in the text above.
    regex: "(Why|How|What|When) [A-Za-z0-9 ,'-]+\\?"
    temperature: 0.8
    top-p: 0.9
  - name: answer
    prompt-template: |-
      {{ text }}

      Using only the text above, answer in one sentence: {{ question }}
    temperature: 0
  - name: verdict
    prompt-template: |-
      Passage: {{ text }}

      Question: {{ question }}
      Answer: {{ answer }}

      How well does the passage support the answer? Reply in JSON, with a "score" from 1 (not at all) to 5 (fully).
    json-schema:
      type: object
      properties:
        score: {type: integer, minimum: 1, maximum: 5}
      required: [score]
      additionalProperties: false
    temperature: 0
export:
  where: verdict.score >= 4
  user: question
  assistant: answer
  keep-columns: [path]
