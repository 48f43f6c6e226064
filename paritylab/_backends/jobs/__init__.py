"""Unchanged scripts, which run as jobs of their own, and the tapes and recordings that they leave."""
