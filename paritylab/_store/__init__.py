"""Recordings and tapes on disk. README.md describes both."""
