"""Random calls, which check the cost model and give it its profiles."""
