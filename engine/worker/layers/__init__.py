"""The decoder's layers over a packed batch. Each declares the state that it keeps and the activations that it saves."""
