"""The comparison loop, and the comparators that measure each step and hand it to the judge."""
