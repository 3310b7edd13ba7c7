"""The read-only view of a function, the patterns matched on it, and the edits decided on it."""
