"""Finds a JSON schema that only an endless value would match. llguidance accepts such a schema."""

from typing import Any
from urllib.parse import unquote


def endless_reference(schema: dict[str, Any]) -> str | None:
    """A `$ref` that every value must follow for ever, or None.

    A schema is never blamed in doubt: what isn't understood here counts as finite.
    """
    targets = _targets(schema)
    # A fixed point: each reference is endless until its target can do without the endless ones.
    endless = set(targets)
    while finite := {name for name in endless if not _blocker(targets[name], endless)}:
        endless -= finite
    return _blocker(schema, endless)


def _targets(schema: dict[str, Any]) -> dict[str, Any]:
    """What each `$ref` that is a JSON pointer into this schema points to."""
    targets, nodes = {}, list[Any]([schema])
    while nodes:
        node = nodes.pop()
        if isinstance(node, list):
            nodes += node
        elif isinstance(node, dict):
            nodes += node.values()
            if node is not schema and isinstance(node.get("$id"), str):
                return {}  # Pointers under it start from there.
            if isinstance(name := node.get("$ref"), str) and name.partition("/")[0] == "#":
                targets[name] = _follow(schema, name)
    return targets


def _follow(node: Any, pointer: str) -> Any:
    for word in unquote(pointer).split("/")[1:]:
        if isinstance(node, list):
            node = {str(index): item for index, item in enumerate(node)}
        key = word.replace("~1", "/").replace("~0", "~")
        node = node.get(key) if isinstance(node, dict) else None
    return node


def _blocker(node: Any, endless: set[str]) -> str | None:
    """One of the `endless` references that no value of this subschema can avoid."""
    if not isinstance(node, dict):
        return None
    if isinstance(name := node.get("$ref"), str) and name in endless:
        return name
    kinds = _listed(node.get("type"))
    # For each keyword, its alternatives; for each of those, the subschemas that it needs.
    keywords = [
        [_listed(node.get("allOf"))],
        *([[option] for option in _listed(node.get(key))] for key in ("anyOf", "oneOf")),
        [_members(node, kind) for kind in kinds],
    ]
    for alternatives in keywords:
        blockers = [
            next(filter(None, (_blocker(part, endless) for part in needed)), None)
            for needed in alternatives
        ]
        if blockers and all(blockers):
            return blockers[0]
    return None


def _members(node: dict[str, Any], kind: Any) -> list[Any]:
    """The subschemas of the members that a value of this type must have."""
    if kind == "object" and isinstance(properties := node.get("properties", {}), dict):
        other = None if "patternProperties" in node else node.get("additionalProperties")
        return [properties.get(str(key), other) for key in _listed(node.get("required"))]
    if kind == "array" and isinstance(least := node.get("minItems"), int):
        return [*_listed(node.get("prefixItems")), node.get("items")][:least]
    return []


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
