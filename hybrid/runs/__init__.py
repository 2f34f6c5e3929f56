"""The run folder: configuration, ledger, event log, summary, progress and report."""
