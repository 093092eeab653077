"""The residual stream during one forward pass.

A sublayer's outputs are added only when the next sublayer's input is made, so that one kernel does the add and the
norm. The stream is updated in place.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tandem.kernels.backends.interface import Kernels
from tandem.kernels.ops.hyper_connection.interface import NUM_STREAMS, HyperConnectionWeights
from tandem.kernels.ops.norm.interface import PostNormWeights
from tandem.workers.layers.base import LoadedSublayer


class Residual:
    """A single stream: stream += sublayer(norm(stream)). With a post-norm, the output is normed before it is added."""

    num_streams = 1

    def __init__(self, kernels: Kernels[Any], stream: Tensor, epsilon: float, invariant: bool) -> None:
        self._kernels, self._stream, self._epsilon, self._invariant = kernels, stream, epsilon, invariant
        # These belong to the sublayer whose outputs come next.
        self._post_norm: PostNormWeights | None = None
        self._bias: Tensor | None = None

    @staticmethod
    def begin(embeddings: Tensor) -> Tensor:
        """Return the stream that enters the first layer."""
        return embeddings

    def next_input(self, sublayer: LoadedSublayer, outputs: Sequence[Tensor], x: Tensor | None = None) -> Tensor:
        """Add the previous sublayer's outputs, and return this sublayer's input.

        `x` is the first sublayer's input, if the caller has made it already.
        """
        post_norm, self._post_norm = self._post_norm, sublayer.post_norm
        bias, self._bias = self._bias, sublayer.output_bias
        kernels, stream = self._kernels, self._stream
        if x is not None:
            return x
        if post_norm and sublayer.input_scale:
            return kernels.post_norm_add_scaled(stream, outputs, post_norm, sublayer.input_scale, self._epsilon)
        if post_norm:
            return kernels.post_norm_add(stream, outputs, post_norm, sublayer.norm, self._epsilon)
        return kernels.add_rms_norm(stream, outputs[0] if outputs else None, sublayer.norm, self._epsilon, bias)

    def hidden_states(self) -> Tensor:
        """Return the stream as [tokens, hidden_size], which is how a drafter reads it."""
        return self._stream

    def finish(self, outputs: Sequence[Tensor]) -> Tensor:
        """Add the last sublayer's outputs, and return the stream for the next tier."""
        if not (post_norm := self._post_norm):
            return self._stream.add_(outputs[0])
        # The kernel always returns a norm of the sum too, which is not needed here.
        self._kernels.post_norm_add(self._stream, outputs, post_norm, post_norm.norm, self._epsilon)
        return self._stream


class HyperConnectionResidual(Residual):
    """Several streams side by side. Each sublayer reads a weighted sum of them and writes to all of them."""

    num_streams = NUM_STREAMS
    _mixing: Tensor | None = None  # These per-token weights say how the next outputs are written to the streams.

    @staticmethod
    def begin(embeddings: Tensor) -> Tensor:
        return embeddings.repeat(1, NUM_STREAMS)

    def next_input(self, sublayer: LoadedSublayer, outputs: Sequence[Tensor], x: Tensor | None = None) -> Tensor:
        """The input is always computed, since the kernel that makes it also makes the mixing weights."""
        assert isinstance(sublayer.hyper_connection, HyperConnectionWeights)
        x, self._mixing = self._kernels.hc_pre(
            self._stream, outputs, self._mixing, sublayer.hyper_connection, sublayer.norm
        )
        return x

    def hidden_states(self) -> Tensor:
        return self._stream.unflatten(1, (NUM_STREAMS, -1)).mean(1)

    def finish(self, outputs: Sequence[Tensor]) -> Tensor:
        assert self._mixing is not None
        self._kernels.hc_post(self._stream, outputs, self._mixing)
        return self._stream
