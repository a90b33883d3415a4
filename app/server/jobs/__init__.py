"""The job queue: each job's life, its row in SQLite, and its files."""
