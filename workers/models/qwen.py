"""Qwen2 and 2.5, and Qwen3, dense or with experts."""

from tandem.workers.models.architecture import Architecture, decoder
from tandem.workers.models.attention import Attention
from tandem.workers.models.experts import Mixture
from tandem.workers.models.feed_forward import FeedForward
from tandem.workers.models.header import Header
from tandem.workers.models.rotary import read_rotary


def qwen2(header: Header) -> Architecture:
    rotary = read_rotary(header, adjacent_pairs=False)
    return decoder(header, lambda i: (Attention.read(header, i, rotary, biased=True), FeedForward.read(header, i)))


def qwen3(header: Header) -> Architecture:
    rotary = read_rotary(header, adjacent_pairs=False)
    return decoder(header, lambda i: (Attention.read(header, i, rotary, head_norms=True), FeedForward.read(header, i)))


def qwen3moe(header: Header) -> Architecture:
    rotary = read_rotary(header, adjacent_pairs=False)
    return decoder(header, lambda i: (Attention.read(header, i, rotary, head_norms=True), Mixture.read(header, i)))
