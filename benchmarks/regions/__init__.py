"""Norms and softmaxes with their neighbours."""
