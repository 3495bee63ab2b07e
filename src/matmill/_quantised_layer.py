"""Pickled torch.fx graphs name this module and its function, with this spelling."""

from matmill.nn._eight_bit import quantized_linear as quantised_linear

__all__ = ["quantised_linear"]
