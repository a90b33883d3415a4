"""What the operating system gives us: child processes, atomic files, locks, hashes, and facts about the machine."""
