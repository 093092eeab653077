"""The sublayers that models are made of, and the residual stream that joins them.

Each sublayer has two classes. The first, such as `Attention`, is read from a file's header and tells the planner what
the sublayer needs. The second, such as `LoadedAttention`, holds one rank's weights and runs the kernels.
"""
