"""Chooses a route for each kind of call, runs it and remembers the choice."""
