"""Packed weights: the class that holds one, and the ways to and from its codes."""
