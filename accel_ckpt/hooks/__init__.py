"""The only code that changes the user's process. Importing it changes nothing, and docs/process.md lists each hook."""
