"""How ranks reach each other: shared memory within a machine, and gloo between machines."""
