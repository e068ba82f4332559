"""One module a command. Each imports its machinery inside the function, so `--help` stays quick."""
