"""One configuration of the Triton kernel: its price and its steps. It does not import Triton."""

import math
from dataclasses import dataclass, replace

from matmill._backends.cuda import tables
from matmill._backends.cuda.builder import ONE, Builder
from matmill._backends.cuda.costs import reduce_us
from matmill._backends.cuda.family import Configuration
from matmill._backends.triton import compiler, gating, mapping, steps
from matmill._backends.triton.constants import epilogue_of, loads_matrices, multiples_of, terms_of
from matmill._backends.triton.packing import packing_of
from matmill._plan.machine import Machine
from matmill._plan.operands import OPERANDS, bytes_of, with_role
from matmill._plan.plan import Step
from matmill._plan.problem import Gate, Layout, Problem, ceil_div
from matmill._plan.slots import (
    ADDRESSES,
    ALPHA,
    BETA,
    EXPERTS,
    INNER,
    TILES,
    Address,
    K,
    M,
    N,
    Value,
    count_of,
    minimum,
)

_LAUNCH_US = 2.5
_BOX_BYTES = 32768  # of shared memory that the blocks of a multiprocessor have for storing through a map


@dataclass(frozen=True)
class Tiling(Configuration):
    backend, swap = "triton", False

    method: str  # a key of the tables in planner.py
    tile_m: int
    tile_n: int
    tile_k: int
    warps: int
    stages: int
    together: int  # the blocks that share a multiprocessor
    slices: int = 1  # of K, whose partial sums go through the workspace
    mapped: bool = False  # whether the factors are loaded through tensor maps

    @property
    def _name(self) -> str:
        together = f"-by{self.together}" if self.together > 1 else ""
        return f"{self.method}-{self.tile_m}x{self.tile_n}x{self.tile_k}{together}"

    @property
    def _precision(self) -> str:
        method = self.method.removeprefix("packed-")
        return method if method in ("tf32", "bf16x6") else "ieee"

    def _maps_result(self, problem: Problem) -> bool:
        """A split product may store a few rows again, which are no whole box."""
        return self.mapped and self.method != "bf16x6" and mapping.maps_result(problem)

    def _piece(self, problem: Problem) -> int:
        """The columns that are finished at once. Fewer take fewer registers, and a smaller box."""
        if not self.mapped or self.method == "bf16x6" or problem.gate or problem.symmetric:
            return self.tile_n
        most = _BOX_BYTES // self.together // bytes_of(problem.out.dtype, self.tile_m)
        computes = problem.bias or problem.a_scale or problem.b_scale or problem.activation != "none"
        return min(self.tile_n, most, 64 if computes else 128)

    @property
    def _may_persist(self) -> bool:
        """Smaller tiles are chosen for one wave."""
        return self.mapped and self.method == "16bit" and min(self.tile_m, self.tile_n) >= 128

    def _is_persistent(self, problem: Problem) -> bool:
        """The stages then stay in use during the epilogue, which must be light."""
        is_light = self._maps_result(problem) and not loads_matrices(problem)
        return self._may_persist and problem.form == "dense" and is_light

    def _starts_early(self, problem: Problem, machine: Machine) -> bool:
        """Only if its stages keep a multiprocessor to one block. Smaller blocks would crowd where room comes first."""
        stage_bytes = bytes_of_stage(problem, self.tile_m, self.tile_n, self.tile_k)
        has_stages = problem.a.aligned and problem.b.aligned
        return machine.capability >= 90 and has_stages and 2 * self.stages * stage_bytes > machine.shared_bytes

    def __str__(self) -> str:
        return f"triton-{self._name}-split{self.slices}" if self.slices > 1 else f"triton-{self._name}"

    def tiles(self, problem: Problem) -> int:
        """The tiles that are multiplied. For a symmetric result this is an estimate."""
        down, across = ceil_div(problem.m, self.tile_m), ceil_div(problem.n, self.tile_n)
        return problem.batches * ((down * across + max(down, across)) // 2 if problem.symmetric else down * across)

    def microseconds(self, problem: Problem, machine: Machine) -> float:
        tiles, chip = self.tiles(problem) * self.slices, machine.chip
        flops_per_us = chip.triton_tflops[self._name + "-tma" * self.mapped] * 1e6 / chip.multiprocessors
        step = 2 * self.tile_m * self.tile_n * self.tile_k / flops_per_us
        if self.method == "float32" and problem.b.order == "column_major":  # its reads of shared memory collide
            step *= 5
        count = ceil_div(problem.k, self.tile_k * self.slices) + 4 / self.together  # the pipeline and the epilogue
        if self._may_persist and self.together == 1 and tiles > machine.multiprocessors:
            count += 0 if self._is_persistent(problem) else 4  # or else the pipeline is filled anew for each tile
        size = problem.batches * (problem.m * problem.a.bits + problem.n * problem.b.bits) * problem.k / 8
        each: float = ceil_div(tiles, machine.multiprocessors * self.together) * self.together
        if self.mapped and tiles <= machine.multiprocessors:  # a block is faster without its partner
            each = min(each, 1.5)
        # The latency of a lone block's step.
        alone = 1.0 if self._precision == "bf16x6" else 0.5 if problem.scales else 0.2 if self.mapped else 0.3
        busy = count * max(each * step, alone)
        is_small = self.method in ("float32", "bf16x6") and self.tile_m <= 64 and each <= 2
        if is_small and problem.a.aligned and problem.b.aligned:  # it starts sooner than `count` supposes
            busy -= 2.5 * max(step, alone)
        return _LAUNCH_US + math.hypot(busy, size / machine.bandwidth * 1e6) + reduce_us(problem, self.slices, machine)

    def add_steps(self, builder: Builder) -> None:
        problem, columns = builder.problem, self.tile_n // builder.problem.parts  # of the result, in a tile
        tiles = steps.count_tiles(self.tile_m, columns)
        if self.slices > 1:
            return self._add_slices(builder, tiles * self.slices)
        addresses = gating.addresses(problem)
        if problem.form == "ragged_rows":  # each group, and the rows past the last, may end with a part of a tile
            tiles = (M // self.tile_m + INNER + 1) * count_of(N, columns)
        elif problem.form == "list":  # Triton's own launcher brings the table itself, and runs only the last step
            tiles, addresses["table"] = TILES, Address(tables.upload(builder, (self.tile_m, self.tile_n))[0])
        builder.steps.append(self._step(problem, builder, addresses, tiles, ALPHA, BETA))

    def _add_slices(self, builder: Builder, tiles: Value) -> None:
        """The kernel sees a batch of products without an epilogue."""
        problem, dtype, parts = builder.problem, builder.problem.accumulator_dtype, builder.problem.parts
        decoding = {name: x for name, x in problem.present.items() if name in with_role("decoding")}
        bare = problem.without_epilogue().with_operands(out=Layout(dtype, "row_major"), **decoding)
        bare = replace(bare, gate=Gate("none", False) if parts > 1 else None)  # the gate's and the up's sums stay apart
        unit = max([self.tile_k, *(x.rows or 1 for x in decoding.values())])  # a slice begins with a group
        terms, partials = count_of(K, unit * self.slices) * unit, builder.reserve_partials(self.slices)
        strides = {"a": ADDRESSES["a"].column * terms, "b": ADDRESSES["b"].row * terms}  # from slice to slice
        strides |= {name: ADDRESSES[name].row * (terms // x.rows) if x.rows else 0 for name, x in decoding.items()}
        addresses = gating.addresses(bare)
        addresses |= {name: addresses[name]._replace(outer=stride) for name, stride in strides.items()}
        addresses["out"] = Address(partials, INNER * M * N * parts, M * N, N, 1)
        if parts > 1:
            addresses[steps.second_of("out")] = Address(partials + INNER * M * N * bytes_of(dtype))
        builder.steps.append(self._step(bare, builder, addresses, tiles, ONE[dtype], terms))
        builder.reduce(partials, self.slices)

    def _step(
        self, problem: Problem, builder: Builder, addresses: dict[str, Address], tiles: Value, alpha: Value, beta: Value
    ) -> Step:
        present, machine = problem.present.items(), builder.machine
        layouts = {name: x if isinstance(x, Layout) else Layout(x.dtype, "strided") for name, x in present}
        layouts["table"] = Layout("int64", "strided")
        if packing := packing_of(problem, machine.capability, self._precision):  # the kernel addresses its bytes
            data, *strides = addresses["b"]
            layouts["b"] = replace(problem.b, dtype="uint8")
            addresses = addresses | {"b": Address(data, *(x // packing.per_byte for x in strides))}
        layouts, gate = gating.layouts(problem, layouts), gating.gating_of(problem)
        matrices = {name: (layouts[name], address) for name, address in addresses.items()}
        sizes = {"inner": INNER, "size_m": M, "size_n": N, "size_k": K}
        scalars = {**sizes, "tile_count": tiles, "alpha": alpha, "beta": beta}
        scalars |= {"experts": EXPERTS} if problem.form == "indexed" else {}
        scalars |= gating.SETTINGS if gate.is_full else {}
        boxes = {"a": (self.tile_m, self.tile_k), "b": (self.tile_k, self.tile_n)} if self.mapped else {}
        boxes |= {"out": (self.tile_m, self._piece(problem))} if self._maps_result(problem) else {}
        accesses, is_persistent = steps.accesses(matrices, problem.entry_positions), self._is_persistent(problem)
        constants = {
            **{name: 0 for name in ("experts", *gating.SETTINGS) if name not in scalars},
            **{name.upper(): compiler.Access() for name in (*OPERANDS, "table", "slopes")},
            **accesses,
            **mapping.constants(builder, boxes, accesses),
            "MULTIPLES": multiples_of(problem),
            "TILE_M": self.tile_m,
            "TILE_N": self.tile_n,
            "TILE_K": self.tile_k,
            "ACCUMULATOR": problem.accumulator_dtype,
            "REAL": problem.epilogue_dtype,
            "PRECISION": "scaled blocks" if problem.has_block_scales else self._precision,
            "TERMS": terms_of(problem, self.tile_k),
            "PACKING": packing,
            "EPILOGUE": epilogue_of(problem, self._piece(problem), "out" in boxes),
            "GATE": gate,
            "FORM": problem.form,
            "ENTRY_WORDS": problem.entry_words,
            "SLICE": self.slices > 1,
            "LOOPS": bool(problem.sm_limit) or is_persistent,
            "FLATTEN": is_persistent,
            "DEPENDENT": self._starts_early(problem, machine),
        }
        purpose = f"multiply {self.tile_m}x{self.tile_n} tiles"
        if self.slices > 1:
            purpose += f", with K in {self.slices} slices"
        blocks = minimum(tiles, problem.sm_limit) if problem.sm_limit else tiles
        if is_persistent:
            blocks = minimum(blocks, machine.multiprocessors * self.together)
        maps = mapping.maps(builder, boxes)
        return steps.step(
            purpose, "product", machine, blocks, matrices, scalars, constants, self.warps, self.stages, maps
        )


def bytes_of_stage(problem: Problem, tile_m: int, tile_n: int, tile_k: int) -> int:
    return (tile_m * problem.a.bits + tile_n * problem.b.bits) * tile_k // 8
