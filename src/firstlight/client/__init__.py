"""What front ends see of an engine."""
