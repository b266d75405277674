"""What the two generated back ends share."""
