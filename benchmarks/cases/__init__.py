"""The scorecard's model families, faults and healthy pairs."""
