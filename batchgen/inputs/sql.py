"""One DuckDB expression over a table's rows, as `--where` and `--best-by` take it.

A row's value depends on that row alone, so neither batching nor the time of the run changes it.
Cells reach DuckDB as Arrow data, never as SQL, and its connection can reach nothing else.
"""

import difflib
import json
import re
from collections.abc import Collection, Iterator
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from batchgen.errors import Refusal
from batchgen.inputs.json_values import without_companions
from batchgen.packages import require

SANDBOX: dict[str, Any] = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "allow_community_extensions": False,
    "python_enable_replacements": False,
    "temp_directory": "",
    "threads": 1,
}
# What reads the clock, the session or the installation, besides what DuckDB marks as volatile.
UNSTABLE = re.compile(
    r"current_\w+|localtime(stamp)?|pg_(?!typeof|size_pretty)\w+|duckdb_\w+|pragma_\w+"
    r"|getenv|getvariable|version|vector_type|json_serialize_\w+"
)
ONE_ROW = "An expression sees one row at a time; for a list in a row, use list_max and the like."
REFUSED_NODES = {
    "SUBQUERY": "has a subquery. It sees only its own row; to search a list, use list_contains.",
    "WINDOW": f"has a window function. {ONE_ROW}",
    "STAR": "has * or COLUMNS. Name each column.",
    "POSITIONAL_REFERENCE": "has a column's position. Use its name.",
    "PARAMETER": "has a parameter. Write its value.",
}

Node = dict[str, Any]  # of DuckDB's syntax tree


class Expression:
    """Checks `sql` against `schema`, or raises a Refusal that names `flag`.

    `columns` are the columns that it reads, and `type` is its value's.
    """

    def __init__(self, sql: str, schema: pa.Schema, flag: str) -> None:
        require("duckdb")
        self.sql, self._flag, self._connection = sql, flag, _connect()
        self._known = without_companions(schema.names)
        # The newline ends a comment.
        self._query = f"SELECT {sql}\nFROM cells"
        self.columns: list[str] = []
        for node, parameters in _walk(self._parse()):
            self._check(node, parameters, schema)
        nulls = pa.table(
            {name: pa.nulls(1, schema.field(name).type) for name in self.columns} or {"_": [0]}
        )
        self.type: pa.DataType = self._bind(nulls)

    def evaluate(self, table: pa.Table) -> pa.Array:
        """A value for each row. `table` needs only `columns`."""
        import duckdb

        try:
            values = self._run(self._query, table)
        except (duckdb.Error, pa.ArrowException) as error:
            raise self._refusal(
                f"fails on a row: {_reason(error)} TRY_CAST(x AS type) or TRY(...) gives null "
                "for such a cell."
            ) from error
        return values.combine_chunks()

    def _refusal(self, problem: str) -> Refusal:
        return Refusal(f"{self._flag} `{self.sql}` {problem}")

    def _parse(self) -> Node:
        def parse(query: str) -> Node:
            tree = self._connection.execute("SELECT json_serialize_sql(?)", [query]).fetchall()
            return json.loads(tree[0][0], object_hook=_without_location)

        try:
            self.sql.encode()
            tree = parse(self._query.replace("\0", "\\"))
        except (UnicodeError, RecursionError) as error:
            raise self._refusal("is nested too deeply or is not valid text.") from error
        statements = tree.get("statements", [])
        select = statements[0]["node"] if len(statements) == 1 else {}
        items, plain = select.get("select_list", []), parse("SELECT 1 FROM cells")
        is_plain = select == plain["statements"][0]["node"] | {"select_list": items}
        if is_plain and len(items) == 1 and not items[0].get("alias"):
            return items[0]
        detail = tree.get("error_message", "").replace('at or near "FROM"', "at its end")
        raise self._refusal(
            f"is not one SQL expression{f': {detail}' if detail else ''}. Write only what would "
            "follow WHERE, such as: score >= 4 AND lang = 'en'."
        )

    def _check(self, node: Node, parameters: Collection[str], schema: pa.Schema) -> None:
        if problem := REFUSED_NODES.get(node["class"]):
            raise self._refusal(problem)
        path = _path(node)
        if node["class"] == "FUNCTION":
            name = node["function_name"].lower()
            # With one argument, `age` counts from today.
            arguments = len(node.get("children") or node.get("arguments", []))
            if name in _unstable_functions() or (name == "age" and arguments + bool(path) < 2):
                raise self._unstable(f"{name}()")
        if not path or path[0].lower() in parameters:
            return
        column = self._column(path, schema)
        kind = schema.field(column).type
        for name in path[1:]:
            if not pa.types.is_struct(kind):
                break
            alike = [field for field in kind if field.name.lower() == name.lower()]
            if len(alike) > 1:
                raise self._same_but_for_case([field.name for field in alike])
            if not alike:
                raise self._unknown("field", name, [field.name for field in kind])
            kind = alike[0].type
        if alike := [c for c in self.columns if c != column and c.lower() == column.lower()]:
            raise self._same_but_for_case([*alike, column])
        self.columns += [column] * (column not in self.columns)

    def _column(self, path: list[str], schema: pa.Schema) -> str:
        """SQL ignores letter case, but a column of exactly that name wins."""
        name = path[0]
        alike = [name] if name in self._known else []
        alike = alike or [column for column in self._known if column.lower() == name.lower()]
        if len(alike) > 1:
            raise self._same_but_for_case(alike)
        if not alike and re.fullmatch(r"(current_|local)(date|time|timestamp)", name.lower()):
            raise self._unstable(name)
        if not alike:
            if (whole := ".".join(path)) in self._known:
                raise self._refusal(f"needs double quotes around the column {_quoted(whole)}.")
            for field in schema:
                if pa.types.is_struct(field.type) and field.type.get_field_index(name) >= 0:
                    meant = f"{_quoted(field.name)}.{_quoted(name)}"
                    raise self._refusal(f"names {name}, which is no column. Did you mean {meant}?")
            raise self._unknown("column", name, self._known)
        return alike[0]

    def _unstable(self, name: str) -> Refusal:
        return self._refusal(
            f"uses {name}, which can differ from run to run. For a share of the rows use a hash, "
            "as in hash(row_index) % 10 = 0, and write a date as DATE '2026-01-31'."
        )

    def _same_but_for_case(self, names: list[str]) -> Refusal:
        return self._refusal(f"can't tell {' from '.join(names)}, since SQL ignores letter case.")

    def _unknown(self, what: str, name: str, known: list[str]) -> Refusal:
        hint = " Text goes in single quotes." * (f'"{name}"' in self.sql)
        return self._refusal(describe_unknown(what, name, known) + hint)

    def _bind(self, nulls: pa.Table) -> pa.DataType:
        """Try it on a row of nulls, which also shows a constant of the wrong type."""
        import duckdb

        try:
            # Here DuckDB refuses aggregates and UNNEST, even inside its own macros.
            self._run(f"SELECT 1 FROM cells WHERE ({self.sql}\n) IS NULL LIMIT 0", nulls)
            return self._run(self._query, nulls).type
        except (duckdb.Error, pa.ArrowException) as error:
            reason = _reason(error)
            if re.search("cannot contain (aggregates|window)|UNNEST not supported", reason):
                raise self._refusal(f"has an aggregate or UNNEST. {ONE_ROW}") from error
            raise self._refusal(f"can't be used: {reason}") from error

    def _run(self, query: str, table: pa.Table) -> pa.ChunkedArray:
        cells = [self._as_utf8(name, table[name]) for name in self.columns]
        # Arrow's scanner would take a name with a dot for a path, so SQL gives the names.
        stored = pa.table({f"c{i}": c for i, c in enumerate(cells or [pa.nulls(len(table))])})
        names = ", ".join(f"c{i} AS {_quoted(n, always=True)}" for i, n in enumerate(self.columns))
        self._connection.register("stored", stored)
        try:
            result = self._connection.sql(
                f"WITH cells AS (SELECT {names or 1} FROM stored) {query}"
            )
            return result.to_arrow_table().column(0)
        finally:
            self._connection.unregister("stored")

    def _as_utf8(self, name: str, cells: pa.ChunkedArray) -> pa.ChunkedArray:
        """DuckDB trusts Arrow's text to be UTF-8, which Parquet files don't guarantee."""
        try:
            cells.validate(full=True)
        except pa.ArrowInvalid as error:
            if cells.type not in (pa.string(), pa.large_string(), pa.string_view()):
                raise self._refusal(f"can't read the column {name}: {error}.") from error
            texts = (c and c.decode(errors="replace") for c in cells.cast("binary").to_pylist())
            return pa.chunked_array([pa.array(texts, pa.large_string())])
        return cells


class Condition(Expression):
    """An expression that is true or false."""

    def __init__(self, sql: str, schema: pa.Schema, flag: str) -> None:
        super().__init__(sql, schema, flag)
        if not pa.types.is_boolean(self.type):
            raise self._refusal(f"gives {self.type}, not true or false. Compare it with a value.")

    def mask(self, table: pa.Table) -> NDArray[np.bool_]:
        """Whether it holds for each row. Null is false, as in SQL's WHERE."""
        return self.evaluate(table).fill_null(False).to_numpy(zero_copy_only=False)


def describe_unknown(what: str, name: str, known: list[str]) -> str:
    """The end of a sentence about a flag that names a column or a field that does not exist."""
    if not known:
        return f"names {name}, and there are no {what}s."
    folded = {other.casefold(): other for other in known}
    nearest = folded[difflib.get_close_matches(name.casefold(), folded, n=1, cutoff=0)[0]]
    return (
        f"names {name}, and there is no such {what}. The nearest is {_quoted(nearest)}; the "
        f"{what}s are {', '.join(map(_quoted, known))}."
    )


def _connect() -> Any:
    import duckdb

    connection = duckdb.connect(config=dict(SANDBOX))
    # The first two would come from the environment.
    for setting in ("TimeZone = 'UTC'", "Calendar = 'gregorian'", "enable_progress_bar = false"):
        connection.execute(f"SET {setting}")
    connection.execute("SET lock_configuration = true")
    return connection


@cache
def _unstable_functions() -> set[str]:
    """The functions whose value depends on more than their arguments, and macros that call one."""
    # One that is consistent only within a query reads the clock, or if it has parameters, the time
    # zone, which is fixed.
    functions = (
        _connect()
        .execute(
            "SELECT lower(function_name), macro_definition, stability = 'VOLATILE' OR "
            "(stability != 'CONSISTENT' AND len(parameters) = 0) FROM duckdb_functions()"
        )
        .fetchall()
    )
    names = {name for name, _, varies in functions if varies or UNSTABLE.fullmatch(name)} - {
        "error"
    }
    return names | {
        name
        for name, body, _ in functions
        for word in re.findall(r"\w+(?=\()|current_\w+", (body or "").lower())
        if word in names or UNSTABLE.fullmatch(word)
    }


def _walk(tree: Node) -> Iterator[tuple[Node, set[str]]]:
    """Each expression in the tree, with the lambdas' parameters that are in scope there."""
    pending: list[tuple[Any, set[str]]] = [(tree, set())]
    while pending:
        node, scope = pending.pop()
        children = list(node.values()) if isinstance(node, dict) else node
        if isinstance(node, dict) and "class" in node:
            yield node, scope
            if node["class"] == "LAMBDA":
                # `x -> ...` is also a path into JSON. A lambda reads its x, or says `lambda x:`.
                names = _names(node["lhs"])
                if node.get("syntax_type") == "LAMBDA_KEYWORD" or names & _names(node["expr"]):
                    children, scope = [node["expr"]], scope | names
        pending += [(child, scope) for child in children[::-1] if isinstance(child, dict | list)]


def _names(tree: Node) -> set[str]:
    return {path[0].lower() for node, _ in _walk(tree) if (path := _path(node))}


def _path(node: Node) -> list[str]:
    """The column and fields that a node names, if any."""
    if node["class"] != "FUNCTION":
        return node.get("column_names", [])
    # In `text.lower()` the parser takes the column for the function's schema.
    path = node.get("qualified_name", {}).get("path", [])[:-1]
    path = path or list(filter(None, (node.get("catalog"), node.get("schema"))))
    return [] if path == ["main"] else path


def _without_location(node: Node) -> Node:
    return {key: value for key, value in node.items() if not key.startswith("query_location")}


def _quoted(name: str, always: bool = False) -> str:
    return name if name.isidentifier() and not always else '"' + name.replace('"', '""') + '"'


def _reason(error: Exception) -> str:
    """DuckDB's message, without the query that it quotes and its list of overloads."""
    text = re.split(r"\n\s*(?:LINE \d+:|Candidate functions:)", str(error))[0]
    return " ".join(re.sub(r"^[\w ]+ Error: ", "", text).split())[:500].rstrip(".") + "."
