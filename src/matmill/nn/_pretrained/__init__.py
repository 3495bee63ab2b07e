"""Loads and saves models of transformers. Only `entries` may be imported without that package."""
