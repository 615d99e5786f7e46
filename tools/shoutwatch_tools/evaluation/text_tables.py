"""Formats tables for a terminal, with control characters escaped."""

from collections.abc import Iterable, Sequence

from shoutwatch.terminal import escape_text


def format_markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Return `rows` under `header` as a Markdown table with padded cells."""
    header, *rows = ([escape_text(cell) for cell in cells] for cells in (header, *rows))
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def format_aligned_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1
) -> str:
    """Return `rows` under `header`, with the columns after `text_columns` right-aligned."""
    lines = [
        [escape_text(" ".join(str(cell).split())) for cell in cells] for cells in (header, *rows)
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if column < text_columns else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(cells, widths, strict=True))
        ).rstrip()
        for cells in lines
    )
