"""What the commands share: arguments, printing, formatting and transfers of files."""
