"""What all requests go through: jobs, lanes, fair admission and futures."""
