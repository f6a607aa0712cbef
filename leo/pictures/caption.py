"""Draws text below a frame."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

WHITE, GREY, GREEN = (255, 255, 255), (175, 180, 190), (110, 225, 140)
_BACKGROUND, _MARGIN, _LINE_HEIGHT, _FONT_SIZE = (24, 26, 32), 8, 20, 15


def add_caption(frame: np.ndarray, lines: Sequence[tuple[str, tuple[int, int, int]]]) -> Any:
    """Return a Pillow image of `frame` above `lines` of (text, colour). Long lines get a smaller font."""
    from PIL import Image, ImageDraw

    height, width = frame.shape[:2]
    image = Image.new("RGB", (width, height + _MARGIN + _LINE_HEIGHT * len(lines)), _BACKGROUND)
    image.paste(Image.fromarray(np.asarray(frame, np.uint8)))
    for i, (text, colour) in enumerate(lines):
        size = next((s for s in range(_FONT_SIZE, 8, -1) if _load_font(s).getlength(text) <= width - 2 * _MARGIN), 8)
        ImageDraw.Draw(image).text((_MARGIN, height + _MARGIN // 2 + _LINE_HEIGHT * i), text, colour, _load_font(size))
    return image


@functools.cache
def _load_font(size: int) -> Any:
    from PIL import ImageFont

    return ImageFont.load_default(size)
