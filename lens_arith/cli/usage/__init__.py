"""Every command's flags. Nothing heavy is imported here, so that `--help` is instant."""
