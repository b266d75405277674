"""A *region*: a norm or two, with the element-wise work around them, as plain data.

Everything else derives from this one description: the JAX path (`evaluate`), the backward pass
(`backward`), and the generated kernel.
"""
