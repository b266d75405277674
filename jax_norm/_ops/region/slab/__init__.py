"""The regions of batch, group and instance norm.

Their arrays have the axes (..., batch, outer, channels, inner), with size 1 where they broadcast.
"""
