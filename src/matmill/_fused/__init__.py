"""Layers that are more than one product: gated products and blocks, experts, and the loss."""
