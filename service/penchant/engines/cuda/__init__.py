"""The engines for NVIDIA GPUs. See docs/gpu.md."""
