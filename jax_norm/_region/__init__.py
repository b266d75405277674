"""A *region*: a norm or two, with the element-wise work around them, as plain data.

Every norm is a region, even one with no neighbours. Everything else derives from this description:
the JAX path (`evaluate`), the backward pass (`backward`), and the choice or the source of a kernel.
"""
