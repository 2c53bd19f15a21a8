"""What a row says to the model, as text or as a chat, before any chat template."""

from typing import Any

from batchgen.config import Recipe
from batchgen.job.chats import BadPrompt, Chat, read_prompt
from batchgen.job.template import PromptTemplate


class Wording:
    def __init__(self, recipe: Recipe) -> None:
        source = recipe.prompt_template
        self._recipe = recipe
        self._template = None if source is None else PromptTemplate(source)
        self.columns = self._template.columns if self._template else [str(recipe.prompt_column)]

    def document(self, cells: dict[str, Any]) -> str:
        cell = cells[str(self._recipe.document_column)] or ""
        return cell.decode() if isinstance(cell, bytes) else cell

    def prompt(self, cells: dict[str, Any], cut: int = 0) -> str | Chat:
        """Without the last `cut` characters of the document."""
        if cut:
            cells = cells | {str(self._recipe.document_column): self.document(cells)[:-cut]}
        if self._template is None:
            return read_prompt(cells[self.columns[0]])
        text = self._template.render(cells)
        # Instructions around nothing would be paid for and trained on.
        if not text.strip() or all(map(_is_blank, (cells[name] for name in self.columns))):
            raise BadPrompt("the prompt is blank")
        return text

    def chat(self, prompt: str | Chat) -> Chat:
        """It ends with an assistant turn only if that is to be continued."""
        recipe = self._recipe
        chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        while recipe.drop_final_message and chat and chat[-1]["role"] == "assistant":
            chat.pop()
        if not chat:
            raise BadPrompt("the chat has only assistant turns")
        if chat[-1]["role"] == "assistant" and not recipe.continue_final_message:
            raise BadPrompt(
                "the chat ends with an assistant turn; use --continue-final-message to continue "
                "it, or --drop-final-message to have it written anew"
            )
        if recipe.system_prompt is not None and chat[0]["role"] != "system":
            chat.insert(0, {"role": "system", "content": recipe.system_prompt})
        return chat


def _is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str | bytes) and not cell.strip())
