"""For `locate()`: each statement of the user's code that a job runs, with the values that it read and wrote."""
