"""Methods that test a circuit."""
