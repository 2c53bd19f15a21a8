# Writes dialogues in which the model plays both a persona and the assistant.
# The dataset is then in dialogues/dataset.
rows: 6
draw: persona=jobs/personas.txt
output: dialogues
model: HuggingFaceTB/SmolLM2-360M-Instruct
stages:
  - name: chat
    rollout: jobs/dialogue.py:converse
    system-prompt: You are a helpful assistant. Answer in two sentences.
    max-tokens: 160
    temperature: 0.7
export:
  messages: chat
  keep-columns: persona
