"""Flash attention for Hopper, on one device's arrays."""

from pallas_kernels.flash_attention._reference import reference
from pallas_kernels.flash_attention.attention import backward, flash_attention, forward, unsupported
from pallas_kernels.flash_attention.masks import Mask, Spans, make_mask
from pallas_kernels.flash_attention.tiles import TILES, Tiles

__all__ = [
    "TILES",
    "Mask",
    "Spans",
    "Tiles",
    "backward",
    "flash_attention",
    "forward",
    "make_mask",
    "reference",
    "unsupported",
]
