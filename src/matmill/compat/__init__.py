"""Other libraries' call shapes, on matmill's kernels. A client changes only its import."""
