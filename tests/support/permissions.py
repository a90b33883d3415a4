def open_to_others(*paths):
    """Those of these files and folders, and of all that is in them, that anyone but their owner may use."""
    return [each for path in paths for each in (path, *path.rglob("*")) if each.stat().st_mode & 0o077]
