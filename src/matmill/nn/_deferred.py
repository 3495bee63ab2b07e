"""Logits that are not computed until something needs their values, which a cross-entropy does not.

A model's own code runs on them. They follow what `linear_cross_entropy` can do in their place: positive factors, one
tanh, casts, and views that keep the classes whole. Anything else computes them, and then gets what it always did.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from matmill._call.call import Call
from matmill._fused import autocast
from matmill._fused.loss import cross_entropy
from matmill._options import passed
from matmill.nn._eight_bit import EightBit
from matmill.nn._packed import Packed

_LEAST, _MOST = 2.0**-20, 2.0**20  # of a factor


class Head:
    """One call of a model's last layer, and what has become of its logits."""

    def __init__(self, layer: Any, x: Tensor) -> None:
        self.layer, self.x = layer, x
        self.classes = layer.out_features
        self.has_given_loss = False
        self.needed_by: str | None = None  # the first operation that needed the logits

    def product(self, x: Tensor) -> Call:
        layer, bias = self.layer, self.layer.bias
        if not isinstance(layer, (EightBit, Packed)):
            return Call(x, layer.weight, bias=bias, linear=True, options=passed())
        bias = bias if bias is None or bias.dtype is x.dtype else bias.float()
        if isinstance(layer, Packed):
            return layer._held()._product(True, x, bias)
        return Call(x, layer.qweight, bias=bias, b_scale=layer.weight_scale, linear=True, options=passed())


class _Form(NamedTuple):
    """The logits are outer * z, or outer * tanh(inner * z), where z is the head's result for x."""

    x: Tensor
    dtype: torch.dtype
    outer: float = 1.0
    inner: float | None = None


def defer(layer: Any, x: Tensor) -> "Deferred":
    dtype = x.dtype if isinstance(layer, EightBit) else autocast.dtype_for(x) or x.dtype
    return Deferred(Head(layer, x), _Form(x, dtype), None, None)


def _computed(x: Any, by: str) -> Any:
    if type(x) in (tuple, list):
        return type(x)([_computed(each, by) for each in x])
    return x.compute(by) if isinstance(x, Deferred) else x


def _apply(name: str, function: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
    return function(*_computed(arguments, name), **{key: _computed(x, name) for key, x in keywords.items()})


class Deferred:
    """It is no tensor subclass, so that torch.compile traces it like any object, and a graph has no sign of it."""

    def __init__(self, head: Head, form: _Form, source: "Deferred | None", step: Any) -> None:
        self.head, self.form = head, form
        self.source, self.step = source, step  # the operation that made it from other logits, and its arguments
        self.value: Tensor | None = None

    def compute(self, by: str) -> Tensor:
        if self.head.needed_by is None:
            self.head.needed_by = by
        if self.value is None:
            if self.source is None:
                self.value = self.head.layer(self.head.x)
            else:
                function, arguments, keywords = self.step
                self.value = function(self.source.compute(by), *arguments, **keywords)
        return self.value

    def _then(self, name: str, form: _Form | None, function: Any, *arguments: Any, **keywords: Any) -> Any:
        """`form` is the result's, or None if it has none. Logits that exist may have been changed in place."""
        if form is None or self.head.needed_by is not None:
            return _apply(name, function, (self, *arguments), keywords)
        return Deferred(self.head, form, self, (function, arguments, keywords))

    # What costs nothing to ask

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.form.x.shape[:-1], self.head.classes]) if self.value is None else self.value.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.form.dtype

    @property
    def device(self) -> torch.device:
        return self.form.x.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    # What is followed

    def _scaled(self, number: Any, divides: bool) -> _Form | None:
        if not isinstance(number, (int, float)) or not _LEAST <= number <= _MOST:
            return None
        return self.form._replace(outer=self.form.outer / number if divides else self.form.outer * number)

    def __mul__(self, other: Any) -> Any:
        return self._then("multiplication", self._scaled(other, False), operator.mul, other)

    def __rmul__(self, other: Any) -> Any:
        return self.__mul__(other)

    def __truediv__(self, other: Any) -> Any:
        return self._then("division", self._scaled(other, True), operator.truediv, other)

    def tanh(self) -> Any:
        form = self.form._replace(outer=1.0, inner=self.form.outer) if self.form.inner is None else None
        return self._then("a second tanh", form, torch.tanh)

    def contiguous(self) -> Any:
        return self._then("contiguous", self.form, Tensor.contiguous)

    def to(self, *arguments: Any, **keywords: Any) -> Any:
        """A cast to a narrower type than the head's is more than a rounding that we may spare."""
        form: _Form | None = self.form
        wide_enough = (self.head.x.dtype, self.dtype, torch.float32, torch.float64)
        for each in (*arguments, *keywords.values()):
            if form and isinstance(each, torch.dtype) and each in wide_enough:
                form = form._replace(dtype=each)
            elif not (isinstance(each, torch.device) and each == self.device):
                form = None
        return self._then("to", form, Tensor.to, *arguments, **keywords)

    def _reshaped(self, sizes: Any) -> _Form | None:
        sizes, x = sizes[0] if len(sizes) == 1 and isinstance(sizes[0], (tuple, list)) else sizes, self.form.x
        if len(sizes) < 2 or sizes[-1] != self.head.classes or not x.numel():
            return None
        return self.form._replace(x=x.reshape(*sizes[:-1], x.shape[-1]))

    def view(self, *sizes: Any) -> Any:
        return self._then("view", self._reshaped(sizes), Tensor.view, *sizes)

    def reshape(self, *sizes: Any) -> Any:
        return self._then("reshape", self._reshaped(sizes), Tensor.reshape, *sizes)

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Any:
        keeps_classes = end_dim % self.ndim < self.ndim - 1
        form = self.form._replace(x=self.form.x.flatten(start_dim, end_dim)) if keeps_classes else None
        return self._then("flatten", form, Tensor.flatten, start_dim, end_dim)

    def __getitem__(self, key: Any) -> Any:
        """Slices of the tokens."""
        keys, form = key if isinstance(key, tuple) else (key,), None
        if all(each is Ellipsis or isinstance(each, slice) for each in keys):
            last, reaches_classes = keys[-1], len(keys) >= self.ndim or any(each is Ellipsis for each in keys)
            if last is Ellipsis or not reaches_classes or (last.start is last.stop is last.step is None):
                form = self.form._replace(x=self.form.x[key])
        return self._then("indexing", form, operator.getitem, key)

    def _loss(
        self,
        target: Any,
        weight: Any = None,
        size_average: Any = None,
        ignore_index: int = -100,
        reduce: Any = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> Tensor | None:
        """The arguments are those of `F.cross_entropy`. None if it must have the logits."""
        (x, dtype, outer, inner), head = self.form, self.head
        is_plain = weight is None and size_average is None and reduce is None and head.needed_by is None
        if not (is_plain and x.dim() == 2 and isinstance(target, Tensor) and target.dtype is torch.int64):
            return None
        softcap, scale = (None, outer) if inner is None else (outer, outer * inner)
        loss = cross_entropy(head.product(x), target, reduction, ignore_index, label_smoothing, softcap, scale)
        head.has_given_loss = True
        return loss if autocast.dtype_for(x) else loss.to(dtype)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if arguments and isinstance(logits := arguments[0], Deferred):
            if function is torch.tanh and not keywords:
                return logits.tanh()
            if function is nn.functional.cross_entropy:
                loss = logits._loss(*arguments[1:], **keywords)
                if loss is not None:
                    return loss
                return _apply("a cross_entropy with class weights or soft labels", function, arguments, keywords)
        return _apply(getattr(function, "__name__", "a function"), function, arguments, keywords)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(Tensor, name):
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        return getattr(self.compute(name), name)

    def float(self) -> Any:  # it comes last, as it hides the type from the annotations that follow
        return self.to(torch.float32)


def _computing(name: str) -> Callable[..., Any]:
    def method(self: Deferred, *arguments: Any) -> Any:
        return getattr(self.compute(name), name)(*_computed(arguments, name))

    return method


# Python looks these up in the class.
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
_OTHERS = ("neg", "pos", "abs", "eq", "ne", "lt", "le", "gt", "ge", "setitem", "len", "iter", "bool")
for _name in (f"__{name}__" for name in (*(way + x for x in _ARITHMETIC for way in ("", "r", "i")), *_OTHERS)):
    if hasattr(Tensor, _name) and _name not in vars(Deferred):
        setattr(Deferred, _name, _computing(_name))
