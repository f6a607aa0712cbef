"""The style that all plots share, and saving them."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from leo.checks import resolve_name

# Okabe and Ito's colours, which are distinguishable with colour-vision deficiencies.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999"]
_STYLE = {
    "text.parse_math": False,  # a run's or goal's name may contain $
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#E6E6E6",
    "legend.frameon": False,
}


@contextlib.contextmanager
def create_figure(width: float, height: float) -> Iterator[Any]:
    """Yield a Matplotlib figure of `width` × `height` inches that needs no display."""
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_STYLE):  # pyright: ignore[reportArgumentType]
        yield Figure((width, height), dpi=150, layout="constrained")


def save(figure: Any, path: str | Path) -> None:
    """Write `figure` to `path`, in the format of its suffix."""
    import matplotlib

    path = Path(path).expanduser()
    resolve_name("image format", path.suffix.removeprefix("."), figure.canvas.get_supported_filetypes())
    path.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context(_STYLE):  # pyright: ignore[reportArgumentType]
        figure.savefig(path)
