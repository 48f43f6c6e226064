"""A comparison's measurements and verdict, and how they are saved and loaded."""

from paritylab._result.about import About
from paritylab._result.finding import Finding, place_named
from paritylab._result.log import Log, Remarks, Series, StepRecord, StepRows
from paritylab._result.outcome import Outcome
from paritylab._result.tolerance import Tolerance, checked_tolerance, smallest_atol, stored_rtols
