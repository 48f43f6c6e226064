"""What runs inside a user's job: one observer of the training loop, and the actions that it calls."""
