"""Every decision about a verdict, made on plain numbers. Nothing here knows a tensor or a process.

policy.py has the constants, the floors modules say what a healthy error can be, rule.py holds an error against its
floor, `rules` has a named function for each decision, and reasons.py lists what can make a verdict "inconclusive".
"""

from paritylab._judge.reasons import Doubt, Reason
from paritylab._judge.rule import Floors, Ruling
from paritylab._judge.terms import Declared, Terms
