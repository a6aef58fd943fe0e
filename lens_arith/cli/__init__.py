"""The command line: arguments in, one call, files out."""
