"""Interfaces to Linux: files, locks, CPUs, memory, GPUs and the shell."""
