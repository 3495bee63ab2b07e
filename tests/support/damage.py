"""Damages stored JSON for the fuzz tests."""

import json

from hypothesis import strategies as st


@st.composite
def damaged_lines(draw, text, values):
    """A line of the JSON Lines `text`, in which one field at any depth is replaced with one of the `values`."""
    fields = part = json.loads(draw(st.sampled_from(text.splitlines())))
    while True:
        key = draw(st.sampled_from(list(part) if isinstance(part, dict) else range(len(part))))
        if not isinstance(part[key], dict | list) or draw(st.integers(0, 5)) == 5:
            break
        part = part[key]
    part[key] = draw(values)
    return json.dumps(fields)
