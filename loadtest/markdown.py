"""A benchmark's sentences and tables, printed as Markdown."""

from gateway.reports.wording import Block, Table


def print_block(block: Block) -> None:
    if isinstance(block, Table):
        rule = ["---", *["---:"] * (len(block.headings) - 1)]
        print(*(f"| {' | '.join(map(str, row))} |" for row in (block.headings, rule, *block.rows)), sep="\n")
    else:
        print(block)
    print(flush=True)
