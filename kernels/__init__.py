"""The C and CUDA sources, compiled at first use."""
