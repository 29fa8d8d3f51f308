"""The Matplotlib figures of a run."""
