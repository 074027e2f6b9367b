"""Measures where the rules are wrong: for one step, or for a whole machine."""
