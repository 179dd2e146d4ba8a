"""Quotation marks as files have them, rewritten by the CSV standard. DuckDB's lenient mode would lose characters."""

import re


def with_regular_quotes(lines: str, separator: str, width: int) -> str:
    """Whole lines of a table with `width` columns, in which every field means what its writer meant."""
    between = re.escape(separator)
    opening = rf'"(?<![^{between}\n]")'  # a quote that starts a field
    if '\\"' in lines and re.search(rf'{opening}[^"\n]*\\"[^{between}\n"]', lines):
        lines = re.sub(rf'(?s){opening}((?:[^"\\]|\\.)*+)"', _without_backslashes, lines)
    if f"{separator}  " in lines:  # DuckDB allows one space before a quote
        lines = re.sub(rf'{between}  +"(?!")', f'{separator}"', lines)
    if separator == "\t":
        lines = re.sub(rf'{opening}[^"\t\n]+(?=[\t\n])', lambda field: _closed(field, width), lines)
    padding = "" if separator == " " else " *"
    partly_quoted = rf'{opening}[^"{between}\n]+"{padding}[^"{between}\n ][^{between}\n]*'  # as in "Jaws" Returns
    return re.sub(partly_quoted, lambda field: _quoted(field[0]), lines)


def _without_backslashes(field: re.Match[str]) -> str:
    """A field in which a backslash escapes quotes and backslashes, as Spark writes it."""
    return _quoted(re.sub(r'\\(["\\])', r"\1", field[1]))


def _closed(field: re.Match[str], width: int) -> str:
    """A field that opens a quote in a text with tabs. That is only text if its line and the next are whole rows."""
    text = field.string
    start = text.rfind("\n", 0, field.start()) + 1
    end = text.index("\n", field.end())
    line = text[start:end]
    following = text[end + 1 : text.find("\n", end + 1)]
    are_rows = line.count("\t") == width - 1 and (end + 1 == len(text) or following.count("\t") == width - 1)
    return _quoted(field[0]) if are_rows and line.count('"') == 1 and width > 1 else field[0]


def _quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'
