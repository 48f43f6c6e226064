"""Turning tensors into measurements: snapshots, distances, module traces, sketches and recordings."""
