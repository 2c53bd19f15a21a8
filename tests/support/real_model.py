"""The published model that the slow tests run, at one commit, since they rely on its answers."""

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
