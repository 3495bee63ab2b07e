"""Products with packed weights: random weights, the case of the `packed` suite, and its check."""

import functools
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch

from matmill import PackedWeight
from matmill._cli.bench import packed_peers, peers
from matmill._cli.bench.case import CPU_ROTATION_BYTES, MOST_CPU_SETS, TOLERANCES, Case, Comparisons, WrongResultError
from matmill._cli.bench.peers import Inputs, PeerMakers, Peers, relative_rms
from matmill._plan.operands import DTYPES, FORMATS, bytes_of
from matmill._plan.problem import ceil_div
from matmill._tuner import timing

# A kernel may round each weight to the type of x. Among millions of sums, the worst has six times their usual error.
ROUNDING_MARGIN = 4
_PEER_TOLERANCE = 2**-5  # enough to tell that a peer multiplies the same weight


def random_part(name: str, dtype: str, count: int, format: str, k: int, device: torch.device) -> torch.Tensor:
    """Elements for one array of a packed weight, by its operand's name. The weight's values are around 1 / sqrt(K)."""
    takes = FORMATS[format]
    codes = DTYPES[takes.codes]
    divisor = codes.largest * max(k, 1) ** 0.5 / 2
    if name == "b" and format == "fp8":
        values = torch.randn(count, dtype=torch.bfloat16, device=device).mul_(codes.largest / 4)
        return values.clamp_(-codes.largest, codes.largest).to(torch.float8_e4m3fn).view(torch.uint8)
    if name == "b":  # symmetric quantization never gives int8's lowest code
        return torch.randint(int(format == "int8"), 256, (count,), dtype=torch.uint8, device=device)
    if name == "zeros":
        return torch.randint(2**codes.bits, (count,), dtype=torch.uint8, device=device)
    values = torch.rand(count, device=device).add_(0.5)
    if name == "global_scale":
        return values.mul_(divisor)
    values = values if takes.takes_global_scale else values.div_(divisor)
    return (values.log2_().round_().add_(127) if dtype == "uint8" else values).to(getattr(torch, dtype))


def widened(x: Inputs, dtype: torch.dtype = torch.float32) -> Inputs:
    """The same product, with the weight's values in place of its codes."""
    return x._replace(b=x.b.dequantize().to(dtype))


@dataclass(frozen=True)
class Packed(Case):
    """M rows against a weight of (N, K), in the format that `pack` gives by default. `b` of its inputs is its `mT`."""

    format: str = "int4"

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k} {self.dtype} by {self.format}"

    @property
    def gpu_rounds(self) -> int:
        return 7

    @property
    def _group_size(self) -> int:
        return min(FORMATS[self.format].group_sizes[0] or self.k, self.k)

    @property
    def _parts(self) -> dict[str, tuple[str, tuple[int, int]] | None]:
        """The type and the shape of each array of the weight."""
        takes, groups = FORMATS[self.format], (self.n, ceil_div(self.k, self._group_size))
        return {
            "b": ("uint8", (self.n, ceil_div(self.k * DTYPES[takes.codes].bits, 8))),
            "scales": (takes.scales or self.dtype, groups),
            "zeros": ("uint8", groups) if self.format == "int4" else None,
            "global_scale": ("float32", (1, 1)) if takes.takes_global_scale else None,
        }

    @property
    def input_bytes(self) -> int:
        weight = sum(bytes_of(dtype, math.prod(shape)) for dtype, shape in filter(None, self._parts.values()))
        return bytes_of(self.dtype, self.m * self.k) + weight

    @property
    def tolerance(self) -> float:
        return ROUNDING_MARGIN * super().tolerance

    def make_inputs(self, device: torch.device) -> Inputs:
        def random(name: str, dtype: str, shape: tuple[int, int]) -> torch.Tensor:
            return random_part(name, dtype, math.prod(shape), self.format, self.k, device).view(shape)

        a = self._matrix(self.m, self.k, "N", self.dtype, device)
        tensors: Any = tuple(part and random(name, *part) for name, part in self._parts.items())
        return Inputs(a, PackedWeight(tensors, self.format, self._group_size, self.k, a.dtype).mT, {})

    def input_sets(self, device: torch.device) -> list[Inputs]:
        """Copies of one set, so that the weight comes from memory on a CPU too.

        They come in fours, so a peer with a wider weight goes through as many bytes in whole turns of fewer copies.
        """
        on_cpu = min(CPU_ROTATION_BYTES // self.input_bytes, MOST_CPU_SETS)
        count = on_cpu if device.type == "cpu" else timing.rotation(self.input_bytes, device)
        a, b, _ = self.make_inputs(device)
        return [
            Inputs(a.clone(), b._with(tuple(x if x is None else x.clone() for x in b._tensors)), {})
            for _ in range(max(4, count - count % 4))
        ]

    def compilations(self, x: Inputs) -> dict[Hashable, Callable[[], object]]:
        return {self.format: x.b.dequantize} | packed_peers.compilations(x)

    def peers(self, sets: list[Inputs]) -> Peers:
        return packed_peers.wider(sets, widened(sets[0], sets[0].a.dtype).b)

    def fallible_peers(self, sets: list[Inputs]) -> PeerMakers:
        """Each is given the same codes, and must agree with matmill's result, which has been checked."""

        def checked(make: packed_peers.Maker) -> Callable[[int], object]:
            peer = packed_peers.rotated(make(sets[0]), sets, len(sets))
            if not (error := relative_rms(peer(0), self.run(sets[0]))) <= _PEER_TOLERANCE:
                raise WrongResultError(f"its result is wrong, with a relative RMS error of {error:.2g}")
            return peer

        return {name: functools.partial(checked, make) for name, make in packed_peers.packed(sets[0]).items()}

    def _comparisons(self, x: Inputs) -> Comparisons:
        result, expected = self.run(x), peers.reference(widened(x))
        if not (error := relative_rms(result, expected)) <= (allowed := TOLERANCES[self.dtype] / 2):
            raise WrongResultError(f"{self} is wrong: its RMS error is {error:.2g}, where {allowed:.2g} is allowed")
        yield result, expected, 0
