"""`make soak`: ordinary and hostile clients together, against one server on loopback."""
