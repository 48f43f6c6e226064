"""Tracing one pass operator by operator, for `locate()` and `inspect()`."""
