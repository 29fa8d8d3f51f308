"""Launchers decide where workers run: in the calling process, on this machine, or on a Slurm cluster."""
