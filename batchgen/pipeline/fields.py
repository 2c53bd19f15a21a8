"""Finds a template's misspelt struct field, which would otherwise fail every row of its stage."""

import json

import pyarrow as pa
from jinja2 import nodes

from batchgen.errors import Refusal
from batchgen.inputs.json_values import COMPANION
from batchgen.prompts.template import Sandbox
from batchgen.settings import Recipe

GUARDS = ("defined", "undefined", "default", "d")


def check_fields(recipe: Recipe, schema: pa.Schema) -> None:
    variants = json.loads(recipe.prompt_variants or "{}").values()
    for source in filter(None, (recipe.prompt_template, recipe.system_template, *variants)):
        tree = Sandbox().parse(source)
        rebound = {node.name for node in tree.find_all(nodes.Name) if node.ctx != "load"}
        # Beside a companion, a cell may hold keys that its column's type lacks.
        columns = {f.name: f.type for f in schema if f.name + COMPANION not in schema.names}
        known = {name: kind for name, kind in columns.items() if name not in rebound}
        # A template may ask whether a field exists, or give it a default.
        guarded = [n.node for n in tree.find_all((nodes.Test, nodes.Filter)) if n.name in GUARDS]
        for node in tree.find_all((nodes.Getattr, nodes.Getitem)):
            if not any(node == other for other in guarded):
                _type_of(node, known)


def _type_of(node: nodes.Node, columns: dict[str, pa.DataType]) -> pa.DataType | None:
    """None if it can't be told."""
    if isinstance(node, nodes.Name):
        return columns.get(node.name)
    if isinstance(node, nodes.Getattr):
        key = node.attr
    elif isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Const):
        key = node.arg.value
    else:
        return None
    if (kind := _type_of(node.node, columns)) is None:
        return None
    if pa.types.is_list(kind) and isinstance(key, int):
        return kind.value_type
    if pa.types.is_list(kind) and not hasattr(list, str(key)):
        raise Refusal(
            f"a template reads the field {key!r}, in line {node.lineno}, of a list. Choose an item "
            "first, as in chat[-1].content."
        )
    if pa.types.is_struct(kind):
        names = [field.name for field in kind]
        if key in names:
            return kind[names.index(key)].type
        if not hasattr(dict, str(key)):
            raise Refusal(
                f"a template reads the field {key!r}, in line {node.lineno}, of a value that has "
                f"only {', '.join(names)}."
            )
    if pa.types.is_string(kind) and isinstance(key, str) and not hasattr(str, key):
        raise Refusal(
            f"a template reads the field {key!r}, in line {node.lineno}, of a text. A stage's "
            "output has fields only under a `json-schema`."
        )
    return None
