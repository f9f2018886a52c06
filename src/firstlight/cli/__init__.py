"""The `firstlight` command: a module for each subcommand."""
