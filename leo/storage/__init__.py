"""The files of a run: its description, metrics, checkpoints and agents. Nothing is pickled."""
