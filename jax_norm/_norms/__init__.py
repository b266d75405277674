"""The public functions. Each checks its arguments, and makes a region of them."""
