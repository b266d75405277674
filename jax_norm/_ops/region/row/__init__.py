"""The regions of layer and RMS norm."""
