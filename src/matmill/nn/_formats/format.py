"""What the readers of all formats share: checked access to the settings and the tensors of a checkpoint."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, NoReturn

import numpy
import torch
from torch import Tensor, nn

from matmill._packed.checks import one_of
from matmill._plan.problem import ceil_div
from matmill.nn._eight_bit import DTYPES
from matmill.nn._experts.weights import Encoding
from matmill.nn._formats.rows import Rows, divides, group_sizes, has_finite_scales, in_groups_of, spread

Shape = Sequence[int | None]  # None is any size
Settings = Mapping[str, Any]
# Tensors for quantizing activations and the KV cache, in any format.
PASSED_OVER = re.compile(r"\.((input|output|activation)|q|k|v|kv|kv_cache|prob)_(global_scale|scale|zero_point)$")


def setting(settings: Any, name: str, default: Any, *allowed: Any) -> Any:
    """One of `allowed`, which are values or types. A setting that is absent or null has its default."""
    if not isinstance(settings, Mapping):
        raise ValueError(f"quantization_config has {settings!r} where it must have settings such as {name!r}")
    value = default if settings.get(name) is None else settings[name]
    if not any(type(value) is each or (type(value) is type(each) and value == each) for each in allowed):
        wanted = one_of(f"any {each.__name__}" if isinstance(each, type) else repr(each) for each in allowed)
        raise ValueError(f"quantization_config has {name}={value!r}, but matmill reads only {wanted}")
    return value


def block_setting(settings: Settings, name: str, default: Any) -> tuple[int, int]:
    block = setting(settings, name, default, list, tuple)
    if len(block) != 2 or not all(type(size) is int and size > 0 for size in block):
        raise ValueError(f"quantization_config has {name}={block!r}, but it must be two positive sizes")
    return block[0], block[1]


def key_of(weight_key: str, part: str) -> str:
    """Of "up.weight", the part "scales" is "up.scales", and one like "_scale" is "up.weight_scale"."""
    return weight_key.removesuffix("weight") + part if part[:1].isalpha() else weight_key + part


class Stored(NamedTuple):
    """One weight of a checkpoint, with what the model says of it."""

    tensors: Mapping[str, Tensor]  # the whole checkpoint
    key: str  # that the weight would have there, were it wide
    names: tuple[str, ...]  # of its layer, in the checkpoint and in the model
    layer_class: type[nn.Module]
    in_features: int
    dtype: torch.dtype  # that the weight would have in the model
    device: Any  # where the codes are unpacked. Smaller tensors stay where they are.

    def refuse(self, fault: str) -> NoReturn:
        raise ValueError(f"the checkpoint's {self.key.removesuffix('.weight')} {fault}")

    def has(self, part: str) -> bool:
        return key_of(self.key, part) in self.tensors

    def get(self, part: str, dtypes: Sequence[torch.dtype], *shapes: Shape) -> Tensor:
        """It must have one of the dtypes, and one of the shapes if there are any."""
        if (x := self.tensors.get(key := key_of(self.key, part))) is None:
            raise ValueError(f"the checkpoint lacks the tensor {key}")
        if x.dtype not in dtypes:
            raise ValueError(f"the checkpoint's {key} has dtype {x.dtype}, but its config needs {one_of(dtypes)}")
        if shapes and not any(_fits(x.shape, shape) for shape in shapes):
            wanted = str(tuple(shapes[0])).replace("None", "any")
            raise ValueError(f"the checkpoint's {key} has shape {tuple(x.shape)}, but its config needs {wanted}")
        return x

    def scales(self, part: str, dtypes: Sequence[torch.dtype], rows: Sequence[int], block: Sequence[Any]) -> Tensor:
        """Reads a value for each block, and returns one for each row of a block. A size of None is the whole axis."""
        (*experts, n), k = rows, self.in_features
        height, width = block[0] or n, block[1] or k
        shape = (*experts, ceil_div(n, height), ceil_div(k, width))
        squeezed = [shape[:-axes] for axes in (1, 2) if set(shape[-axes:]) == {1}]  # as some writers store them
        x = self.get(part, dtypes, shape, *squeezed)
        return spread(x.reshape(shape), height, n, -2)

    def rows(self, scheme: str, group_size: int | None, *tensors: Any) -> Rows:
        """In groups that our kernels take. None is the row."""
        k = self.in_features
        group_size, sizes = min(group_size or k, k), group_sizes(scheme, k)
        if (size := next((each for each in sizes if each <= group_size and divides(each, group_size, k)), 0)) == 0:
            self.refuse(f"has groups of {group_size}, but {scheme!r} takes only {one_of(sizes)}, or a multiple")
        return in_groups_of(Rows(Encoding(scheme, group_size, k), *tensors), size)


def _fits(found: Sequence[int], wanted: Shape) -> bool:
    return len(found) == len(wanted) and all(b in (None, a) for a, b in zip(found, wanted, strict=True))


def check_order(stored: Stored, part: str, group_size: int) -> None:
    """The part, if it is there, says to which group each input belongs."""
    k = stored.in_features
    if stored.has(part):
        found = stored.get(part, (torch.int32, torch.int64), (k,))
        if not numpy.array_equal(found.cpu().numpy(), numpy.arange(k) // group_size):
            stored.refuse(
                f"has a {part.lstrip('_')} that does not follow groups of {group_size}, as with act-order (desc_act or "
                "actorder='group'), but matmill takes only groups of neighbouring inputs"
            )


class Format:
    """Reads the quantized weights of one checkpoint. Making one checks the settings that hold for them all."""

    NAME: ClassVar[str]
    PARTS: ClassVar[tuple[str, ...]]  # as `key_of` takes them. One that ends with another comes before it.
    TRANSPOSES: ClassVar[bool] = True  # whether it stores (N, K) even for a layer that holds (K, N)
    NEEDS_FINITE_SCALES: ClassVar[bool] = True

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.notes: dict[str, None] = {}  # what `report` says of how the model departs from the checkpoint

    def note(self, text: str) -> None:
        self.notes[text] = None

    def pass_over(self, key: str) -> None:
        """Takes note of a key that `PASSED_OVER` matches."""
        is_of_layer = any(match[2] for match in PASSED_OVER.finditer(key))
        self.note(f"Stored scales of {'inputs' if is_of_layer else 'the KV cache'} are passed over.")

    def weight_key(self, key: str) -> str | None:
        """That of the weight of which the tensor is a part, if its name says so."""
        for part in self.PARTS:
            if key.endswith(f".{part}" if part[0].isalpha() else part):
                return key.removesuffix(part) + ("weight" if part[0].isalpha() else "")
        return None

    def check_wide(self, names: tuple[str, ...], layer_class: type[nn.Module]) -> None:
        """Raises if the config contradicts a layer that the checkpoint holds wide."""

    def read(self, stored: Stored) -> Rows:
        raise NotImplementedError

    def weight(self, stored: Stored) -> Rows:
        """Reads it, and takes note of what becomes of its input."""
        scheme, group_size, k = (rows := self.read(stored)).encoding
        if self.NEEDS_FINITE_SCALES and not has_finite_scales(rows):  # which are still on the CPU
            stored.refuse("has a scale that is NaN or infinite")
        if scheme in DTYPES:
            self.note(f"8-bit activations get dynamic scales, {'by row' if group_size == k else 'by 128'}.")
        return rows
