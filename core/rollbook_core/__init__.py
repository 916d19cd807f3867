"""What the components share: record types, task files, model loading and errors."""
