"""What a tuner may choose. The backward pass has no choice: its tiles fill a multiprocessor."""

from dataclasses import dataclass, replace

from pallas_kernels._pipeline import SHARED_BYTES, WARPGROUP_ROWS

_ITEM_BYTES = 2


@dataclass(frozen=True)
class Tiles:
    """`keys` and `stages` are upper limits, which `fitted` lowers to what a head size allows."""

    queries: int = 128  # of a block; each 64 take a warpgroup
    keys: int = 128  # of one step
    stages: int = 4  # key and value tiles in shared memory
    heads: int = 4  # the most that a block takes in turn, loading one while it finishes another
    take_turns: bool = True  # warpgroups alternate between softmax and the tensor cores

    def __post_init__(self) -> None:
        if self.queries not in (128, 192) or self.keys not in (64, 128):
            raise ValueError(f"{self} needs 128 or 192 queries, and 64 or 128 keys.")
        if self.stages < 2 or self.heads < 1:
            raise ValueError(f"{self} needs at least two stages and one head.")

    @property
    def warpgroups(self) -> int:
        return self.queries // WARPGROUP_ROWS

    def fitted(self, head_dim: int) -> "Tiles":
        # Three warpgroups get 160 registers a thread: too few for wide scores and a wide output.
        keys = 64 if self.warpgroups == 3 and head_dim > 64 else self.keys
        rows = SHARED_BYTES // (head_dim * _ITEM_BYTES)
        stages = (rows - 2 * self.queries) // (2 * keys)
        return replace(self, keys=keys, stages=min(self.stages, stages))


TILES = {
    "square": Tiles(),
    "tall": Tiles(queries=192),
    "free_running": Tiles(take_turns=False),
}


def best_guess(length: int, head_dim: int) -> Tiles:
    # Narrow heads are bound by softmax, which a third warpgroup hides. On short sequences its
    # taller tiles waste more than that along the diagonal.
    return TILES["tall" if head_dim == 64 and length >= 4096 else "square"]
