"""The REST API, the metrics and the viewer. They reach a run through its store alone."""
