from collections.abc import Sequence

def configure(
    limit_bytes: int | None, heed_headroom: bool, huge_pages: bool, idle_seconds: float | None
) -> None: ...
def stats() -> dict[str, int]: ...
def reset_peak() -> None: ...
def release() -> int: ...
def memory_info() -> tuple[int, int]: ...
def hook_api_address() -> int: ...
def pack(
    sizes: Sequence[int],
    lowers: Sequence[int],
    uppers: Sequence[int],
    alignment: int,
    seconds: float,
    sufficient_height: int,
    tolerance: float,
    /,
) -> tuple[list[int], int, int, bool]: ...
def find_collisions(
    sizes: Sequence[int],
    lowers: Sequence[int],
    uppers: Sequence[int],
    offsets: Sequence[int],
    most: int,
    /,
) -> list[tuple[int, int]]: ...
def screen_pickle(data: bytes, /) -> None: ...

class Dataflow:
    def __init__(
        self,
        ops: Sequence[tuple[list[int], list[int], list[int], list[tuple[int, int]]]],
        sizes: Sequence[int],
        kept: Sequence[int],
        /,
    ) -> None: ...
    def reorder(self, seconds: float, /) -> list[int]: ...
    def choose_in_place(self, order: Sequence[int], /) -> list[tuple[int, int]]: ...
