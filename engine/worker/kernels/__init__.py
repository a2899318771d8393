"""The operations that layers are made of. Each exists in plain torch and in Triton, behind one interface."""
