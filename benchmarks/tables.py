"""Prints Markdown tables one row at a time."""


def print_row(*cells: object) -> None:
    """Print one row, with floats to three significant digits."""
    print(
        "|",
        " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells),
        "|",
        flush=True,
    )


def print_header(*titles: str) -> None:
    """Start a table."""
    print()
    print_row(*titles)
    print_row(*["---"] * len(titles))
