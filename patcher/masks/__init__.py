"""Lowers masks and packed offsets to the blocks of scores that have to be computed."""
