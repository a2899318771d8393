"""Where workers run, and how to reach them."""
