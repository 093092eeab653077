"""The execution of steps on one device: input tensors, CUDA graphs and sampling."""
