"""The run folder: configuration, ledger, event log, summary and progress."""
