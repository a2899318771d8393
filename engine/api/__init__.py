"""The HTTP routes. They only check and translate requests; scheduling and the lifecycle decide what happens next."""
