"""What a planner knows: the product, and the machine. Both are plain data, so planning needs no GPU."""

from dataclasses import dataclass, replace
from typing import Any, Self

from matmill import _native

OPERANDS = ("a", "b", "c", "bias", "out", "a_scale", "b_scale", "offsets")
OUT = OPERANDS.index("out")
SCALE_BLOCK = _native.SCALE_BLOCK
BLOCK_EXTENTS = (1, SCALE_BLOCK, None)  # of `quantize`, in the order of `Grain` in native/runtime/scales.h
PHASES = ("all", "clear", "measure", "convert")  # of a quantizer


@dataclass(frozen=True)
class Layout:
    """One batch of matrices. The fields are those of `Layout` in native/runtime/signature.h."""

    dtype: str
    order: str  # "row_major", "column_major" or "strided"
    aligned: bool  # the copy engine can address it
    whole_vectors: bool  # it is aligned, and its lines are whole 16 bytes
    on_cache_lines: bool
    repeats: tuple[bool, bool, bool, bool]  # it is broadcast along: the outer batch, the inner batch, rows, columns

    @property
    def itemsize(self) -> int:
        return _native.DTYPES[self.dtype]

    def transposed(self) -> Self:
        order = {"row_major": "column_major", "column_major": "row_major"}.get(self.order, self.order)
        outer, inner, rows, columns = self.repeats
        return replace(self, order=order, repeats=(outer, inner, columns, rows))

    def __str__(self) -> str:
        axes = [name for name, on in zip(("outer", "inner", "rows", "columns"), self.repeats, strict=True) if on]
        notes = (
            ["aligned"] * self.aligned
            + ["ragged"] * (self.aligned and not self.whole_vectors)
            + [f"same_{axis}" for axis in axes]
        )
        return " ".join([self.dtype, self.order, *notes])


@dataclass(frozen=True)
class Scale:
    """What shares one scale along each axis of its operand: an "element", a "block" or the "whole"."""

    rows: str
    columns: str

    def transposed(self) -> Self:
        return replace(self, rows=self.columns, columns=self.rows)

    def __str__(self) -> str:
        extents = {"element": "1", "block": str(SCALE_BLOCK), "whole": "all"}
        return f"{extents[self.rows]} by {extents[self.columns]}"


@dataclass(frozen=True)
class Problem:
    """A canonical product. Each size is the top of a range, and one plan serves the whole range."""

    batch: tuple[int, int]
    m: int
    n: int
    k: int
    a: Layout
    b: Layout
    c: Layout | None
    bias: Layout | None
    out: Layout
    a_scale: Scale | None
    b_scale: Scale | None
    form: str  # "dense", "ragged_rows", "ragged_sum" or "list"; in the others than "dense", batch[1] counts the groups
    activation: str
    sum_dtype: str
    epilogue_dtype: str
    backend: str  # the one asked for, or "any"
    allow_tf32: bool
    batch_invariant: bool
    sm_limit: int  # or 0

    @classmethod
    def from_signature(cls, signature: tuple[Any, ...]) -> Self:
        _device, batch, m, n, k, layouts, scales, *rest = signature
        a, b, c, bias, out = (layout and Layout(*layout) for layout in layouts)
        a_scale, b_scale = (scale and Scale(*scale) for scale in scales)
        return cls(batch, m, n, k, a, b, c, bias, out, a_scale, b_scale, *rest)

    @property
    def batches(self) -> int:
        return self.batch[0] * self.batch[1]

    @property
    def scales_blocks(self) -> tuple[bool, bool]:
        """For a and for b: whether its scale changes along K, so that it applies to each block's sum."""
        a, b = self.a_scale, self.b_scale
        return bool(a and a.columns == "block"), bool(b and b.rows == "block")

    def transposed(self) -> Self:
        """The product of b's transpose and a's."""
        c, bias = (x and x.transposed() for x in (self.c, self.bias))
        a, b, out = self.b.transposed(), self.a.transposed(), self.out.transposed()
        a_scale, b_scale = (x and x.transposed() for x in (self.b_scale, self.a_scale))
        return replace(self, m=self.n, n=self.m, a=a, b=b, c=c, bias=bias, out=out, a_scale=a_scale, b_scale=b_scale)

    @property
    def entry_words(self) -> int:
        """Of each problem in a list's table, which native/runtime/list.h describes."""
        return 4 + 3 * sum(getattr(self, name) is not None for name in OPERANDS[:-1])

    def typical(self) -> Self:
        """A dense batch that is about as much work, for the cost models. A list's sizes are not known to its plan."""
        if self.form == "dense":
            return self
        groups, m, n, k = self.batch[1], self.m, self.n, self.k
        if self.form == "list":
            groups, m, n, k = 64, 512, 512, 512
        elif self.form == "ragged_rows":  # uneven groups leave more of their last tiles empty than equal ones
            groups = min(groups, m)
            m = ceil_div(m, groups) + min(m // groups, 32)
        elif k:
            k = k // groups + 32
        a, b, out = (replace(x, repeats=(False,) * 4) for x in (self.a, self.b, self.out))
        return replace(self, batch=(1, groups), m=m, n=n, k=k, a=a, b=b, out=out)

    def distinct(self, x: Layout) -> int:
        """How many different matrices an operand has."""
        return (1 if x.repeats[0] else self.batch[0]) * (1 if x.repeats[1] else self.batch[1])

    def __str__(self) -> str:
        batch = f"{self.batches} of " if self.batches > 1 else ""
        extras = ["block scales" if any(self.scales_blocks) else "scales"] * bool(self.a_scale or self.b_scale)
        extras += [name for name in ("c", "bias") if getattr(self, name)]
        extras += [self.activation] * (self.activation != "none")
        return f"{batch}{self.m}x{self.n}x{self.k} {self.a.dtype}" + (f" with {', '.join(extras)}" if extras else "")


@dataclass(frozen=True)
class Quantization:
    """From matrices `x` of M x N, to `q` and their scales. In a plan's slots, these are a, out and a_scale."""

    batch: tuple[int, int]
    m: int
    n: int
    x: Layout
    q: Layout
    scale: Scale
    backend: str

    @classmethod
    def from_signature(cls, signature: tuple[Any, ...]) -> Self:
        _device, batch, m, n, _k, (x, *_, q), (scale, _), *_, backend, _tf32, _invariant, _limit = signature
        return cls(batch, m, n, Layout(*x), Layout(*q), Scale(*scale), backend)

    @property
    def is_by_rows(self) -> bool:
        """Whether each row has one scale of its own."""
        return self.scale.columns == "whole" and (self.scale.rows == "element" or self.m == 1)

    def phases(self, tile_m: int, tile_n: int) -> tuple[str, ...]:
        """The launches of a kernel that holds such tiles. One does, unless a scale spans several tiles."""
        spans = (self.scale.rows == "whole" and self.m > tile_m) or (self.scale.columns == "whole" and self.n > tile_n)
        return PHASES[1:] if spans else PHASES[:1]

    def __str__(self) -> str:
        return f"{self.m}x{self.n} {self.x.dtype} to {self.q.dtype} in blocks of {self.scale}"


def is_quantization(signature: tuple[Any, ...]) -> bool:
    """It has no b."""
    _device, _batch, _m, _n, _k, (_a, b, *_), *_ = signature
    return b is None


@dataclass(frozen=True)
class Machine:
    """A model of GPU."""

    name: str
    capability: int  # NVIDIA's, or 0
    multiprocessors: int
    shared_bytes: int  # the most that one block may have
    l2_bytes: int
    bandwidth: float  # nominal, in bytes a second


def ceil_div(x: int, y: int) -> int:
    return (x + y - 1) // y
