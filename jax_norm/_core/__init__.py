"""What every norm shares."""
