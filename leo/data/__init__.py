"""Offline data: reading and validating data sets, learning from them, and recording a run's transitions."""

from leo.data.files import read
from leo.data.offline import Offline
from leo.data.recording import Recording
from leo.data.transitions import Transitions
from leo.data.validation import checked

__all__ = ["Offline", "Recording", "Transitions", "checked", "read"]
