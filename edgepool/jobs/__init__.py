"""The one way that a job takes: from a source, through an engine, to a sink."""
