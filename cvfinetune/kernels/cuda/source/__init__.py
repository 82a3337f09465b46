"""CUDA C++, which `_launch.py` has NVRTC compile."""
