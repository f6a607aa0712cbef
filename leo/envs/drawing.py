"""2-D rendering for the built-in environments."""

import numpy as np
from jaxtyping import ArrayLike

from leo.goals import GoalSet

WALL, FLOOR, GOAL, AGENT = (52, 58, 70), (238, 236, 230), (240, 170, 30), (0, 114, 178)
PIXELS = 384


def make_pixel_grid(low: float, high: float, pixels: int = PIXELS) -> tuple[np.ndarray, np.ndarray]:
    """The x and y of each pixel in a square image, with y upwards."""
    ticks = low + (np.arange(pixels) + 0.5) * (high - low) / pixels
    x, y = np.meshgrid(ticks, ticks[::-1])
    return x, y


def draw_disc(
    image: np.ndarray, x: np.ndarray, y: np.ndarray, centre: ArrayLike, radius: float, colour: tuple[int, int, int]
) -> np.ndarray:
    """A copy of `image` with a disc on it."""
    centre_x, centre_y = np.asarray(centre)
    return np.where((np.hypot(x - centre_x, y - centre_y) <= radius)[..., None], np.array(colour, np.uint8), image)


def mark_goal(image: np.ndarray, x: np.ndarray, y: np.ndarray, goals: GoalSet, name: str | None) -> np.ndarray:
    """A copy of `image` with the cell of a goal in a plane, if `name` is one."""
    if goals.space is None or name not in goals.names:
        return image
    inside = np.abs(np.stack([x, y], -1) - goals.space.centres[goals.index(name)]) <= goals.space.cell / 2
    return np.where(inside.all(axis=-1, keepdims=True), np.array(GOAL, np.uint8), image)
