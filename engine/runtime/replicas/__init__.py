"""A runtime's replicas as the server sees them, and the choice of the replica that takes each command."""
