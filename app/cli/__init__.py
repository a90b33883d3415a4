"""The command line: main.py, and a module for each command. Each imports what is heavy only when it runs."""
