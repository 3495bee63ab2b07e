"""The public formats of quantized checkpoints, a file for each. Nothing here imports transformers."""
