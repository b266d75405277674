"""Generates Ops for the row skeleton, which runs layer and RMS norm."""
