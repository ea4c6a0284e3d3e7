"""PyTorch's ATen programs. Only the files that take one from memory import PyTorch; a `.pt2` file needs none."""
