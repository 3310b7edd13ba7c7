"""The work behind each pass: read the view, decide on it, and have the dialect apply the edits."""
