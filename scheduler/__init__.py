"""From a model file to tasks: importers, partitioning, placement and the ledger."""
