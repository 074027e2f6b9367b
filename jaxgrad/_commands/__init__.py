"""What `python -m jaxgrad` does, with a file for each command."""
