"""Ordinary training scripts, and one-line faults that are drawn in them at random."""
