"""A model of GPU: what its driver reports, and what has been measured on its chip."""

import functools
import json
from dataclasses import dataclass, field
from pathlib import Path

CHIPS = Path(__file__).parent / "chips"
FALLBACK_CHIP = "h100"  # prices every GPU that has no file of its own


@dataclass(frozen=True, eq=False)
class Chip:
    """A file of chips/, which is named for a word in the names of its GPUs."""

    multiprocessors: int  # of the GPU that was measured
    filled_by_clusters: dict[str, int]  # by the size of a cluster: the multiprocessors that such clusters can fill
    # What a tile kernel may bring into the L2 cache while its predecessor drains. On an H100, 7 MB is 6% faster than
    # none at 16x4096x4096, and twice as much is slower.
    prefetch_bytes: int
    triton_tflops: dict[str, float]  # by the name of a tiling, on the whole GPU
    measurements: list[str]  # the files, in the repository, of the times that tools/calibrate.py fits `fitted` to
    fitted: dict[str, dict[str, float]]  # the fields of each class of `Costs`, by its name


@functools.cache
def chip_named(gpu: str) -> Chip:
    path = next((path for path in sorted(CHIPS.glob("*.json")) if path.stem in gpu.lower()), None)
    return Chip(**json.loads((path or CHIPS / f"{FALLBACK_CHIP}.json").read_bytes()))


@dataclass(frozen=True)
class Machine:
    """The C library passes the fields before `chip` to the planner, so they stay as they are."""

    name: str
    capability: int  # NVIDIA's, or 0
    multiprocessors: int
    shared_bytes: int  # the most that one block may have
    l2_bytes: int
    bandwidth: float  # nominal, in bytes a second
    chip: Chip = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "chip", chip_named(self.name))

    def filled_by(self, cluster_size: int) -> float:
        """The multiprocessors that clusters can fill, as no cluster spans two groups of them."""
        filled = self.chip.filled_by_clusters.get(str(cluster_size), self.chip.multiprocessors)
        return self.multiprocessors * filled / self.chip.multiprocessors
