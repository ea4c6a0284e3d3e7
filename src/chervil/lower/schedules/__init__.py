"""The loop nests of the fusion groups, with one folder for each kind of target, and `simt/` for CUDA kernels."""
