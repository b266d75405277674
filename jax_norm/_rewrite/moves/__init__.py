"""Gives a region the moves before its operands and after its results. See _region/moves.py."""
