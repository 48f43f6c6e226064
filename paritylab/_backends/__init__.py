"""The two ways to run the reference from the candidate's state."""
