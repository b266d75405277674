"""The back ends that run a region: the built kernels, and the generated row and slab kernels.

backend.py says what each supplies, and choose.py which one a region gets.
"""
