"""Where a video cuts: at a frame that differs from the one before it far more than its neighbours do."""

from collections.abc import Sequence

import av
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

# A change is the mean absolute difference of two frames, in percent. A talking head's is under 1.5, and a cut's 20.
MIN_CUT_CHANGE = 3
_CUT_RATIO, _CUT_EXCESS = 4, 7  # over the neighbours' changes: either is enough
_NEIGHBOURS = 7  # on each side


class ChangeMeter:
    """Call it with each frame in turn, for its change from the one before."""

    def __init__(self) -> None:
        self._graph, self._layout = av.filter.Graph(), ""

    def __call__(self, frame: av.VideoFrame) -> float:
        layout = (
            f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1/25"
            f":colorspace={int(frame.colorspace)}:range={int(frame.color_range)}"
        )
        if layout != self._layout:
            graph = self._graph = av.filter.Graph()
            graph.link_nodes(graph.add("buffer", layout), graph.add("scdet"), graph.add("buffersink")).configure()
            self._layout = layout
        self._graph.push(frame)
        return float(self._graph.pull().metadata["lavfi.scd.mafd"])


def find_cuts(changes: Sequence[float]) -> list[int]:
    """The frames that start a scene.

    scdet's own score compares a change with the last one alone. So it misses the end of a one-frame shot, and where
    frames are repeated to raise the rate, it takes every movement for a cut. The upper quartile is blind to neither.
    """
    neighbourhoods = sliding_window_view(np.pad(changes, _NEIGHBOURS, "reflect"), 2 * _NEIGHBOURS + 1)
    usual = np.quantile(neighbourhoods, 0.75, axis=1)
    threshold = np.minimum(_CUT_RATIO * usual, usual + _CUT_EXCESS).clip(MIN_CUT_CHANGE)
    return np.flatnonzero(np.greater(changes, threshold)).tolist()
