"""Warnings about input that a job's settings leave out of its prompts."""

import json
import re
from collections.abc import Iterator

from batchgen.prompts.builder import Cells
from batchgen.prompts.chats import decoded, value_at
from batchgen.settings import Recipe

# Columns that, in well-known datasets, hold the rest of the prompt: Alpaca's, Dolly's, SQuAD's,
# OpenOrca's and LLaMA-Factory's.
CONTEXT_COLUMNS = ("input", "context", "instruction", "passage", "choices", "options")
CHAT_COLUMNS = ("system", "system_prompt", "history")
CHAT_PROMPTS = ("messages", "conversations")
# What a request in OpenAI's or vLLM's batch files may set beside its messages, and the flag for it.
BODY_SETTINGS = {
    **dict.fromkeys(("max_tokens", "max_completion_tokens"), "--max-tokens-column {}"),
    "temperature": "--temperature-column {}",
    "seed": "--seed-column {}",
    "response_format": "--json-schema-column {}.json_schema.schema",
    **{
        key: f"--{key.replace('_', '-')}, for all rows"
        for key in (
            *("top_p", "top_k", "min_p", "n", "stop", "min_tokens", "logprobs", "top_logprobs"),
            *("presence_penalty", "frequency_penalty", "repetition_penalty"),
            "chat_template_kwargs",
        )
    },
    **dict.fromkeys(("tool_choice", "logit_bias", "reasoning_effort"), ""),
}


def unused_settings(recipe: Recipe, cells: Cells) -> Iterator[str]:
    """The settings that stand beside a prompt such as body.messages, and that no flag reads."""
    if recipe.prompt_column not in recipe.derived_columns:
        return
    column, *keys, _ = str(recipe.prompt_column).split(".")
    body = decoded(value_at(cells[column], keys))
    for key in BODY_SETTINGS if isinstance(body, dict) else ():
        path = ".".join([column, *keys, key])
        is_read = any(f"{name}.".startswith(f"{path}.") for name in recipe.setting_columns)
        if body.get(key) is not None and not is_read:
            advice = BODY_SETTINGS[key].format(path)
            yield f"sets {path}, which is not used" + f". Give {advice}" * bool(advice)


def left_out(recipe: Recipe, columns: list[str], column_was_named: bool) -> Iterator[str]:
    """None of these changes what is generated."""
    if re.search(r"\{\{.*\}\}|\{%.*%\}", recipe.system_prompt or "", re.S):
        yield (
            "--system-prompt is not a template, so its braces reach the model as they are. "
            "For a row's columns, give --system-template"
        )
    if "chat_template_kwargs" in columns and recipe.chat_template is not None:
        yield "Column 'chat_template_kwargs' is not read. --chat-template-kwargs sets them for all"
    if recipe.rollout is not None:
        return
    sources = {
        f"--prompt-variants {k}": v for k, v in json.loads(recipe.prompt_variants or "{}").items()
    }
    sources |= {
        "--prompt-template": recipe.prompt_template,
        "--system-template": recipe.system_template,
    }
    for flag, source in sources.items():
        if "sample_index" in columns and "sample_index" in (source or "") and recipe.n > 1:
            yield f"In {flag}, sample_index is the input's column, the same for all --n samples"
        for name in re.findall(r"(?<![{\w])\{(\w+)\}(?!\})", source or ""):
            if name in columns:
                yield f"{flag} leaves {{{name}}} as it is. Write {{{{ {name} }}}}"
    if (prompt := recipe.prompt_column) is None:
        unused = recipe.tools_column is None and "tools" not in str(sources.values())
        if "tools" in columns and unused and recipe.chat_template is not None:
            yield "Column 'tools' is left out. Give --tools-column tools, or '' to end this warning"
        return
    is_chat = prompt.rpartition(".")[2].lower() in CHAT_PROMPTS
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
