"""What every part of the report is written with."""

from rich.table import Column, Table
from rich.text import Text


def plain(text: str, style: str = "") -> Text:
    """Names and answers come from the checkpoint: nothing in them may drive the terminal."""
    safe = (char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)
    return Text("".join(safe), style)


def new_table(*columns: Column | str) -> Table:
    return Table(*columns, box=None, pad_edge=False, header_style="dim")
