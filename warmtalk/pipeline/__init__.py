"""From a request to windows of frames. Start reading at core.py."""
