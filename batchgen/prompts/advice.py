"""Warnings about input that a job's settings leave out of its prompts."""

import re
from collections.abc import Iterator

from batchgen.settings import Recipe

# Columns that, in well-known datasets, hold the rest of the prompt: Alpaca's, Dolly's, SQuAD's,
# OpenOrca's and LLaMA-Factory's.
CONTEXT_COLUMNS = ("input", "context", "instruction", "passage", "choices", "options")
CHAT_COLUMNS = ("system", "system_prompt", "history")
CHAT_PROMPTS = ("messages", "conversations")


def left_out(recipe: Recipe, columns: list[str], column_was_named: bool) -> Iterator[str]:
    """None of these changes what is generated."""
    if re.search(r"\{\{.*\}\}|\{%.*%\}", recipe.system_prompt or "", re.S):
        yield (
            "--system-prompt is not a template, so its braces reach the model as they are. "
            "Put a row's columns into the prompt with --prompt-template"
        )
    if "chat_template_kwargs" in columns and recipe.chat_template is not None:
        yield "Column 'chat_template_kwargs' is not read. --chat-template-kwargs sets them for all"
    if (prompt := recipe.prompt_column) is None:
        unused = recipe.tools_column is None and "tools" not in str(recipe.prompt_template)
        if "tools" in columns and unused and recipe.chat_template is not None:
            yield "Column 'tools' is left out. Give --tools-column tools, or '' to end this warning"
        for name in re.findall(r"(?<![{\w])\{(\w+)\}(?!\})", recipe.prompt_template or ""):
            if name in columns:
                yield f"--prompt-template leaves {{{name}}} as it is. Write {{{{ {name} }}}}"
        return
    is_chat = prompt.lower() in CHAT_PROMPTS
    for name in (name for name in columns if name != prompt):
        if name.lower() in CONTEXT_COLUMNS and not (column_was_named or is_chat):
            yield (
                f"The prompt is column {prompt!r} alone, without {name!r}. To use both, give "
                f"--prompt-template '{{{{ {prompt} }}}} {{{{ {name} }}}}'. "
                f"--prompt-column {prompt} ends this warning"
            )
        elif name.lower() in CHAT_COLUMNS and not column_was_named:
            yield (
                f"The prompt is column {prompt!r} alone, without {name!r}. To use both, make them "
                f"turns of one chat. --prompt-column {prompt} ends this warning"
            )
        elif name == recipe.chat_tools_column and not is_chat:
            yield (
                f"Column {name!r} goes only with prompts that are chats. For text too, give "
                f"--tools-column {name}"
            )
