"""The first schema."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

INT = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "boots",
        sa.Column("number", INT, primary_key=True, autoincrement=False),
        sa.Column("boot_id", sa.Text(), nullable=False),
        sa.Column("segment", INT, nullable=False),
        sa.Column("segment_offset", INT, nullable=False),
        sa.Column("highest_sequence", INT, nullable=False),
        sa.Column("first_beat_us", INT, nullable=True),
        sa.Column("last_beat_us", INT, nullable=True),
        sa.Column("last_beat", sa.LargeBinary(), nullable=True),
        sa.Column("closed", sa.Boolean(), nullable=False),
    )
    op.create_index("boots_by_id", "boots", ["boot_id"], unique=True)
    op.create_table(
        "requests",
        sa.Column("request_key", INT, primary_key=True, autoincrement=False),
        sa.Column("start_us", INT, nullable=False),
        sa.Column("tenant", sa.Text(), nullable=False),
        sa.Column("record", sa.LargeBinary(), nullable=False),
    )
    op.create_index("requests_by_start", "requests", ["start_us"])
    op.create_index("requests_by_tenant", "requests", ["tenant", "start_us"])
    op.create_table(
        "open_requests",
        sa.Column("request_key", INT, primary_key=True, autoincrement=False),
        sa.Column("start_us", INT, nullable=False),
        sa.Column("only_backend", sa.Text(), nullable=True),
        sa.Column("record", sa.LargeBinary(), nullable=False),
    )
    op.create_table(
        "tariffs",
        sa.Column("boot", INT, primary_key=True, autoincrement=False),
        sa.Column("version", INT, primary_key=True, autoincrement=False),
        sa.Column("backend", sa.Text(), nullable=False),
        sa.Column("record", sa.LargeBinary(), nullable=False),
    )
    op.create_table(
        "rent_periods",
        sa.Column("boot", INT, primary_key=True, autoincrement=False),
        sa.Column("backend", sa.Text(), primary_key=True, autoincrement=False),
        sa.Column("start_us", INT, primary_key=True, autoincrement=False),
        sa.Column("end_us", INT, nullable=False),
        sa.Column("rent_nano_per_hour", INT, nullable=False),
        sa.Column("available", sa.Boolean(), nullable=False),
        sa.Column("still_listed", sa.Boolean(), nullable=False),
    )
    op.create_index("rent_periods_by_end", "rent_periods", ["end_us"])
    op.create_table(
        "counted_tokens",
        sa.Column("rollup_us", INT, primary_key=True, autoincrement=False),
        sa.Column("backend", sa.Text(), primary_key=True, autoincrement=False),
        sa.Column("boot", INT, primary_key=True, autoincrement=False),
        sa.Column("input_tokens", INT, nullable=False),
        sa.Column("output_tokens", INT, nullable=False),
    )
    op.create_table(
        "journal_damage",
        sa.Column("boot", INT, primary_key=True, autoincrement=False),
        sa.Column("segment", INT, primary_key=True, autoincrement=False),
        sa.Column("segment_offset", INT, primary_key=True, autoincrement=False),
        sa.Column("size_bytes", INT, nullable=False),
    )
    op.create_table(
        "accounts",
        sa.Column("number", INT, primary_key=True, autoincrement=False),
        sa.Column("tenant", sa.Text(), nullable=False),
        sa.Column("cost_centre", sa.Text(), nullable=False),
        sa.Column("model", sa.Text(), nullable=False),
        sa.Column("request_class", sa.Text(), nullable=False),
    )
    op.create_index(
        "accounts_by_name", "accounts", ["tenant", "cost_centre", "model", "request_class"], unique=True
    )
    op.create_table(
        "rollups",
        sa.Column("span_us", INT, primary_key=True, autoincrement=False),
        sa.Column("tag", sa.Text(), primary_key=True, autoincrement=False),
        sa.Column("start_us", INT, primary_key=True, autoincrement=False),
        sa.Column("backend", sa.Text(), primary_key=True, autoincrement=False),
        sa.Column("account", INT, primary_key=True, autoincrement=False),
        sa.Column("tag_value", sa.Text(), primary_key=True, autoincrement=False),
        sa.Column("requests", INT, nullable=False),
        sa.Column("failed_requests", INT, nullable=False),
        sa.Column("estimated_requests", INT, nullable=False),
        sa.Column("on_time_requests", INT, nullable=False),
        sa.Column("input_tokens", INT, nullable=False),
        sa.Column("cached_tokens", INT, nullable=False),
        sa.Column("output_tokens", INT, nullable=False),
        sa.Column("fare_nano", INT, nullable=False),
        sa.Column("estimated_fare_nano", INT, nullable=False),
        sa.Column("rent_nano", INT, nullable=False),
        sa.Column("charges_nano", INT, nullable=False),
        sa.Column("rented_us", INT, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "explained_tokens",
        sa.Column("rollup_us", INT, primary_key=True, autoincrement=False),
        sa.Column("backend", sa.Text(), primary_key=True, autoincrement=False),
        sa.Column("carried_in", sa.Boolean(), primary_key=True, autoincrement=False),
        sa.Column("input_tokens", INT, nullable=False),
        sa.Column("output_tokens", INT, nullable=False),
    )
    op.create_table(
        "claim_blocks",
        sa.Column("backend", sa.Text(), nullable=False),
        sa.Column("minute_us", INT, nullable=False),
        sa.Column("start_us", INT, nullable=False),
        sa.Column("end_us", INT, nullable=False),
        sa.Column("claims", sa.LargeBinary(), nullable=False),
    )
    op.create_index("claim_blocks_by_time", "claim_blocks", ["backend", "minute_us", "start_us", "end_us"])
    op.create_table(
        "unsettled",
        sa.Column("backend", sa.Text(), primary_key=True, autoincrement=False),
        sa.Column("start_us", INT, primary_key=True, autoincrement=False),
        sa.Column("end_us", INT, nullable=False),
        sa.Column("drafted_until_us", INT, nullable=False),
    )
    op.create_table(
        "slices",
        sa.Column("backend", sa.Text(), primary_key=True, autoincrement=False),
        sa.Column("start_us", INT, primary_key=True, autoincrement=False),
        sa.Column("end_us", INT, nullable=False),
        sa.Column("totals", sa.LargeBinary(), nullable=False),
        sa.Column("request_costs", sa.LargeBinary(), nullable=True),
    )
    op.create_table(
        "request_costs",
        sa.Column("request_key", INT, primary_key=True, autoincrement=False),
        sa.Column("cost_nano", INT, nullable=False),
    )
    op.create_table(
        "price_corrections",
        sa.Column("number", INT, primary_key=True, autoincrement=False),
        sa.Column("start_us", INT, nullable=False),
        sa.Column("end_us", INT, nullable=False),
        sa.Column("record", sa.LargeBinary(), nullable=False),
    )
    op.create_table(
        "closes",
        sa.Column("until_us", INT, primary_key=True, autoincrement=False),
        sa.Column("record", sa.LargeBinary(), nullable=False),
    )
    op.create_table(
        "watermarks",
        sa.Column("name", sa.Text(), primary_key=True, autoincrement=False),
        sa.Column("time_us", INT, nullable=False),
    )
