"""Installing the locked packages. Standard library only, since it runs before any are there."""
