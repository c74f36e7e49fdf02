"""What the step does, found by tracing it."""
