"""What the vision towers share: a transformer over an image's patches, with 2D RoPE, on torch's own kernels.

The residual stream and the norms are float32. The patches of one token lie together, and the tokens are in rows.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from tandem.kernels.quant.formats import DeviceKind
from tandem.workers.checkpoint.base import Checkpoint
from tandem.workers.vision.weights import BOUNDS, COMPUTE_TYPES, Part, TowerWeights, expansion_bytes, resident_bytes
from tandem.workers.weights.header import Header

# The math backend would hold every score, and cuDNN's compiles a plan for each new size of image.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
_MLP_PATCHES = 4096  # The MLP takes this many at a time, which bounds its memory.
_CPU_THREAD_BYTES = 32 << 20  # The CPU's attention and matmuls keep blocks of their own for each thread.


class Markup(NamedTuple):
    """How a family's prompts hold an image."""

    opening: str
    placeholder: str | None  # Each of the image's rows has this token's id, or else the padding token's, which is 0.
    closing: str
    trims_text: bool = False  # The chat template strips the text next to an image.
    result_tags: tuple[str, str] | None = None  # The chat template puts a tool result's images after these tags.


class Rotation(NamedTuple):
    """RoPE's factors, as [patches, 1, sections, 2, frequencies]. The sines of each section's first half are negated."""

    cos: Tensor
    sin: Tensor


class Tower(ABC):
    """A tower as its header describes it. The constructor refuses a file that does not match, and reads no weight."""

    families: ClassVar[tuple[str, ...]]  # It serves language models of these architectures.
    markup: ClassVar[Markup]
    default_tokens: ClassVar[tuple[int, int]]  # An image has at least and at most this many tokens.
    low_detail_tokens: ClassVar[int]  # It has at most this many if a request asks for low detail.
    uses_mrope: ClassVar[bool] = False

    merge: int  # A token is made of this many patches in each direction.
    output_size: int
    rope_base: float
    bidirectional = False  # In the language model's sliding-window layers, an image's rows see each other.
    mean = std = (0.5, 0.5, 0.5)

    def __init__(self, checkpoint: Checkpoint, target: Checkpoint) -> None:
        self.checkpoint, self._header = checkpoint, (header := Header(checkpoint))
        self._parts: dict[str, Part] = {}
        self.width, self.blocks = header.hidden_size, header.count("block_count")
        self.heads, self.patch = header.count("attention.head_count"), header.count("patch_size")
        self.epsilon = header.number("attention.layer_norm_epsilon", 1e-6)
        self.inner = header.shape("v.blk.0.ffn_up.weight")[0]
        if self.width % (8 * self.heads) or self.width // self.heads > 256:
            header.refuse(f"the tower's heads must have a size that is a multiple of 8, up to 256, not {self.head_dim}")
        if (activation := header.setting("activation", "gelu_pytorch_tanh")) != "gelu_pytorch_tanh":
            header.refuse(f"the tower's activation {activation!r:.40} is not supported")
        self._table("v.patch_embd.weight", self.width, 3 * self.patch**2)
        self._read(header, target)
        header.refuse_unused()

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    @property
    def token_side(self) -> int:
        """A token stands for a square with this many pixels on each side."""
        return self.patch * self.merge

    @property
    def token_limit(self) -> int:
        """The tower can take no image of more tokens than this."""
        return 16384

    @abstractmethod
    def grid(self, height: int, width: int, min_tokens: int, max_tokens: int) -> tuple[int, int]:
        """Return the rows and columns of tokens to which a picture of this size is resized."""

    def parts(self, max_tokens: int) -> dict[str, Part]:
        """Return the weights that images of up to this many tokens need."""
        return self._parts

    def weight_bytes(self, kind: DeviceKind, max_tokens: int) -> int:
        return resident_bytes(self.checkpoint, self.parts(max_tokens), kind)

    def scratch_bytes(self, kind: DeviceKind, max_tokens: int) -> int:
        """Return an upper bound on the temporary memory of `encode`."""
        size, width, patches = COMPUTE_TYPES[kind].itemsize, self.width, max_tokens * self.merge**2
        embedding, attention = max(8 * width, 15 * self.patch**2), (12 + 3 * size) * width
        projection = (4 + 3 * size) * width + size * self.output_size // self.merge**2
        mlp = min(patches, _MLP_PATCHES) * (size * 3 * self.inner + (8 + 2 * size) * width)
        stream = patches * (4 * width + 12 * self.head_dim + 3 * self.patch**2)  # RoPE and the pixels stay beside it.
        fixed = expansion_bytes(self.checkpoint, self._parts, kind) + _CPU_THREAD_BYTES * (kind == "cpu")
        return stream + max(patches * max(embedding, attention, projection), mlp) + fixed

    def load(self, device: torch.device, max_tokens: int) -> TowerWeights:
        return TowerWeights(self.checkpoint, self.parts(max_tokens), device)

    def patches(self, pixels: Tensor) -> Tensor:
        """Turn uint8 [height, width, 3] into normalised float32 [patches, 3 * patch * patch]."""
        merge, patch = self.merge, self.patch
        cut = pixels.view(len(pixels) // self.token_side, merge, patch, -1, merge, patch, 3)
        patches = cut.permute(0, 3, 1, 4, 6, 2, 5).reshape(-1, 3, patch * patch).float()
        for channel, (mean, std) in enumerate(zip(self.mean, self.std, strict=True)):
            patches[:, channel].mul_(1 / (255 * std)).sub_(mean / std)
        return patches.flatten(1)

    def encode(self, weights: TowerWeights, pixels: Tensor, after_block: Callable[[], None] = lambda: None) -> Tensor:
        """Return [tokens, output_size] in the compute type, for uint8 [height, width, 3] on the weights' device."""
        height, width = (side // self.patch for side in pixels.shape[:2])
        stream = functional.linear(self.patches(pixels), weights["v.patch_embd.weight"])
        stream += self._in_token_order(self._position_embeddings(weights, height, width))
        rotation = self._rotation(height, width, pixels.device)
        for at in (f"v.blk.{block}." for block in range(self.blocks)):
            stream += self._attention(weights, at, stream, rotation)
            for rows in stream.split(_MLP_PATCHES):
                rows += self._mlp(weights, at, rows)
            if f"{at}out_scale.weight" in weights:
                stream *= weights[f"{at}out_scale.weight"]
            after_block()
        return self._project(weights, stream)

    @abstractmethod
    def _read(self, header: Header, target: Checkpoint) -> None:
        """Read the family's own settings, and claim its weights."""

    @abstractmethod
    def _position_embeddings(self, weights: TowerWeights, height: int, width: int) -> Tensor:
        """Return what is added to the patches' embeddings, as [height, width, self.width]."""

    @abstractmethod
    def _sections(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Arrange the angles of each patch's row and column as [patches, sections, frequencies]."""

    @abstractmethod
    def _attention(self, weights: TowerWeights, at: str, stream: Tensor, rotation: Rotation) -> Tensor:
        """Return what a block's attention adds to the stream."""

    @abstractmethod
    def _mlp(self, weights: TowerWeights, at: str, stream: Tensor) -> Tensor:
        """Return what a block's MLP adds to these rows of the stream."""

    @abstractmethod
    def _project(self, weights: TowerWeights, stream: Tensor) -> Tensor:
        """Merge the patches of each token, and project them to the language model's width."""

    def _table(self, name: str, *shape: int, is_matrix: bool = False) -> None:
        if self._header.weight(name, *shape).scale:
            self._header.refuse(f"{name} has a scale, which is not supported in a vision tower")
        self._parts[name] = Part(name, (0, math.prod(shape[:-1])), is_matrix)

    def _linear(self, stem: str, outputs: int, inputs: int, bias: bool = False) -> None:
        self._table(f"{stem}.weight", outputs, inputs, is_matrix=True)
        if bias:
            self._table(f"{stem}.bias", outputs)
        for name in filter(self._header.has, (f"{stem}.{bound}" for bound in BOUNDS)):
            if math.prod((info := self.checkpoint.tensors[name]).shape) != 1 or info.type not in ("F32", "F16", "BF16"):
                self._header.refuse(f"{name} must be one number")
            self._header.ignore(name)
            self._parts[name] = Part(name, (0, 1), False)

    def _in_token_order(self, grid: Tensor) -> Tensor:
        """Flatten [height, width, values] to [patches, values]."""
        return grid.unflatten(1, (-1, self.merge)).unflatten(0, (-1, self.merge)).transpose(1, 2).flatten(0, 3)

    def _rotation(self, height: int, width: int, device: torch.device) -> Rotation:
        places = torch.meshgrid(torch.arange(height, device=device), torch.arange(width, device=device), indexing="ij")
        count = self.head_dim // 4
        inv_freq = self.rope_base ** -(torch.arange(count, device=device) / count)
        angles = self._sections(*(self._in_token_order(each[..., None]) * inv_freq for each in places))
        cos, sin = angles.cos(), angles.sin()
        return Rotation(torch.stack([cos, cos], 2)[:, None], torch.stack([-sin, sin], 2)[:, None])

    def _rotate(self, x: Tensor, rotation: Rotation, dtype: torch.dtype) -> Tensor:
        """Apply RoPE, in float32, to the heads of each patch."""
        x = x.view(len(x), self.heads, *rotation.cos.shape[2:])
        return (x * rotation.cos).addcmul_(x.flip(3), rotation.sin).to(dtype)

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        q, k, v = (each.view(1, -1, self.heads, self.head_dim).transpose(1, 2) for each in (queries, keys, values))
        with sdpa_kernel(_BACKENDS):
            attended = functional.scaled_dot_product_attention(q, k, v, scale=scale)
        return attended.transpose(1, 2).reshape(len(queries), self.width)
