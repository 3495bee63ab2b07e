"""What the plans for every NVIDIA GPU share: NVRTC, the steps around a product, and the plain kernel."""
