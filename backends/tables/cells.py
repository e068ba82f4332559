"""What the parsers of whole columns share."""


class CellError(ValueError):
    """One cell cannot be read. The table adds the file, the line, the column and the value."""

    def __init__(self, row: int, cause: str) -> None:
        super().__init__(cause)
        self.row = row
