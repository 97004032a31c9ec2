"""Add classes, or more views of known ones, to a model file, without PyTorch and without its training images."""
