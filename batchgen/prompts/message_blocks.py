"""`{% message ROLE %}...{% endmessage %}`, with which a template builds a whole chat.

A block is rendered between random digits that no input holds, and the text is cut at those. So
only the template decides where a turn begins and ends.
"""

import re
import uuid

from jinja2 import TemplateSyntaxError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser

from batchgen.prompts.chats import BadPrompt, Chat

BORDER = str(uuid.uuid4().int)[-24:]
START, AFTER_ROLE, END = (f"{BORDER}{number}" for number in range(3))
TURN = re.compile(f"{START}(.*?){AFTER_ROLE}(.*?){END}", re.S)


class MessageBlocks(Extension):
    tags = {"message"}  # noqa: RUF012 (as Jinja declares it)

    def parse(self, parser: Parser) -> nodes.Node:
        line, role = next(parser.stream).lineno, parser.parse_expression()
        body = parser.parse_statements(("name:endmessage",), drop_needle=True)
        if any(has_blocks(node) for node in body):
            raise TemplateSyntaxError("a message block can't hold another", line)
        # The tags may stand on lines of their own. A cell keeps its own white space.
        for edge, strip in ((0, str.lstrip), (-1, str.rstrip)) if body else ():
            last = output.nodes[edge] if isinstance(output := body[edge], nodes.Output) else None
            if isinstance(last, nodes.TemplateData):
                last.data = strip(last.data)
        head = nodes.Output([nodes.TemplateData(START), role, nodes.TemplateData(AFTER_ROLE)])
        return nodes.Scope([head, *body, nodes.Output([nodes.TemplateData(END)])]).set_lineno(line)


def _is_block(node: nodes.Node) -> bool:
    first = node.find(nodes.TemplateData) if isinstance(node, nodes.Scope) else None
    return first is not None and first.data == START


def has_blocks(node: nodes.Node) -> bool:
    return any(map(_is_block, (node, *node.find_all(nodes.Scope))))


def check_outside(node: nodes.Node) -> None:
    """Refuse text that would belong to no turn."""
    if isinstance(node, nodes.TemplateData) and node.data.strip():
        text = node.data.strip()[:40]
        raise TemplateSyntaxError(f"{text!r} is outside the message blocks", node.lineno)
    if not (_is_block(node) or isinstance(node, nodes.Macro | nodes.AssignBlock)):
        for child in node.iter_child_nodes():
            check_outside(child)


def read_turns(text: str) -> Chat:
    turns = TURN.findall(text)
    if TURN.sub("", text).strip() or text.count(BORDER) != 3 * len(turns):
        raise BadPrompt("the template prints text outside its message blocks, or one in another")
    return [{"role": role, "content": content} for role, content in turns]
