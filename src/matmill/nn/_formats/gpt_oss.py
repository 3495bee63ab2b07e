"""Reads and writes the MXFP4 experts of gpt-oss, whose bytes are those of our own layout."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from matmill._plan.problem import ceil_div
from matmill.nn._formats.format import Format, Stored
from matmill.nn._formats.rows import Rows

_GROUP = 32


class GptOss(Format):
    NAME, PARTS = "gpt-oss's MXFP4", ("_blocks", "_scales")

    def read(self, stored: Stored) -> Rows:
        k = stored.in_features
        blocks = stored.get("_blocks", (torch.uint8,), (None, None, ceil_div(k, _GROUP), _GROUP // 2))
        scales = stored.get("_scales", (torch.uint8,), blocks.shape[:-1])
        return stored.rows("mxfp4", _GROUP, blocks.flatten(-2)[..., : ceil_div(k, 2)], scales)


def tensors(rows: Rows) -> dict[str, Tensor]:
    """By their parts."""
    return {"_blocks": rows.codes.unflatten(-1, (-1, _GROUP // 2)), "_scales": rows.scales}


def config(wide: Iterable[str]) -> dict[str, Any]:
    return {"quant_method": "mxfp4", "modules_to_not_convert": list(wide)}
