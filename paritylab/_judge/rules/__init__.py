"""A named function for each decision. A finding's `rule` is the name of the function that made it.

A rule takes numbers that have been measured already, and has no side effect. Its constants are in policy.py.
"""
