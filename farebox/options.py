"""Options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer


class Format(StrEnum):
    table = "table"
    json = "json"
    csv = "csv"


ConfigOption = Annotated[
    Path | None,
    typer.Option("--config", envvar="FAREBOX_CONFIG", help="The config file.  [default: farebox.yaml]"),
]
FormatOption = Annotated[Format, typer.Option("--format", help="How to print the data.")]
