"""Limits on the memory, nesting depth and item count of an imported file."""

MAX_DEPTH = 64
MAX_ITEM_COUNT = 2**20
BASE_BUDGET_BYTES = 2**28
MAX_EXPANSION_RATIO = 32


class MemoryBudget:
    """Bounds the bytes that are decompressed or computed, so a small file cannot exhaust memory."""

    def __init__(self, file_size: int) -> None:
        self._remaining_bytes = BASE_BUDGET_BYTES
        self.add_file(file_size)

    def add_file(self, file_size: int) -> None:
        self._remaining_bytes += MAX_EXPANSION_RATIO * file_size

    def consume_bytes(self, byte_count: int, description: str) -> None:
        """Deducts `byte_count`, and raises ValueError if that exceeds the budget."""
        self._remaining_bytes -= byte_count
        if self._remaining_bytes < 0:
            raise ValueError(
                f"{description:.200} requires {byte_count} bytes, expected at most "
                f"{self._remaining_bytes + byte_count}, the remaining memory budget. A file may "
                f"expand to {BASE_BUDGET_BYTES >> 20} MiB plus {MAX_EXPANSION_RATIO} times its own "
                "size."
            )


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(
            f"The file has an object nested at depth {depth}, expected at most {MAX_DEPTH}."
        )


def check_item_count(item_count: int) -> None:
    if item_count > MAX_ITEM_COUNT:
        raise ValueError(
            f"The file contains at least {item_count} items, expected no more than "
            f"{MAX_ITEM_COUNT}."
        )
