# Writes chats in which the model calls a tool, and keeps those whose answer is right.
# The dataset is then in tool-use/dataset.
rows: 12
output: tool-use
model: HuggingFaceTB/SmolLM2-360M-Instruct
# This small model's own template shows no tools. Leave this out for a model whose template does.
chat-template: jobs/tools.jinja
stages:
  - name: episode
    rollout: jobs/tools.py:use_tools
    max-tokens: 80
    temperature: 0.7
export:
  messages: episode.messages
  tools: episode.tools
