"""Recordings and tapes on disk. docs/formats.md describes both."""
