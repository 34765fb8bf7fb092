"""The bodies of the commands that the CLI and jobs share."""
