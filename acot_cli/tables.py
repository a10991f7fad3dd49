"""Plain-text tables."""

from collections.abc import Container, Sequence


def format_table(rows: Sequence[Sequence[str]], left_aligned_columns: Container[int] = (0,)) -> str:
    """The other columns are right-aligned. Each row stays on one line, whatever its cells contain."""
    from rich.cells import cell_len  # Counts East Asian characters as two columns

    rows = [list(map(_escape_unprintable, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def pad_cell(column_index: int, cell: str) -> str:
        padding = " " * (widths[column_index] - cell_len(cell))
        return cell + padding if column_index in left_aligned_columns else padding + cell

    return "\n".join("   ".join(map(pad_cell, range(len(row)), row)).rstrip() for row in rows)


def _escape_unprintable(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
