"""Recipes, which paritylab trains in its own worker processes and can rerun at will."""
