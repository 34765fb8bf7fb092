"""What is known about the current process."""

is_command = False  # whether it runs one `bochner` command and no other code
