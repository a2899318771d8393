"""The operations that layers are made of, in plain torch and in Triton, behind one interface."""
