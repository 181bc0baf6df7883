"""The memory that a call's key ranges and block lists take. Tracing needs this, so it imports no Triton."""

from hstu_ops._call import SCHEDULE_TILE

LIST_BLOCK = 64  # rows on each side of a listed block
HEADER_WORDS = 8
# Entries are 16-bit, and handed out in units of this many: one unit for each held row, one for each ROWS_PER_UNIT
# streamed rows, and SPARE_UNITS for each sequence.
UNIT = 8
ROWS_PER_UNIT = UNIT * LIST_BLOCK
SPARE_UNITS = 3


def list_regions(query_rows: int, key_rows: int, batch: int, ranges: int, for_keys: bool) -> dict[str, int]:
    """Their bytes, each a multiple of 16. The keys' tiles need lists only `for_keys`, in a backward pass."""

    def headers(held: int) -> int:
        return 4 * HEADER_WORDS * (held // SCHEDULE_TILE + batch + 1)

    def entries(held: int, streamed: int) -> int:
        return 2 * UNIT * (held + streamed // ROWS_PER_UNIT + SPARE_UNITS * batch)

    regions = {"bounds": 16 * ranges * ((query_rows + SCHEDULE_TILE) // 2 + 1)}
    regions["query_headers"], regions["query_entries"] = headers(query_rows), entries(query_rows, key_rows)
    regions["block_codes"] = regions["query_entries"]
    if for_keys:
        regions["key_headers"], regions["key_entries"] = headers(key_rows), entries(key_rows, query_rows)
    return regions


def shared_list_bytes(rows: int, batch: int, ranges: int) -> int:
    """Of the lists in a schedule, whose regions lie end to end."""
    return sum(list_regions(rows, rows, batch, ranges, for_keys=True).values())
