"""Each module here is one subcommand, and has the functions `add_arguments` and `run`."""
