"""The only code that changes the user's process. Importing it changes nothing. docs/reference.md lists each hook."""
