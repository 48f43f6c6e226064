"""Worker processes, the lockstep loop, anchoring and twins."""
