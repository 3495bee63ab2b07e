"""Measures plans."""
