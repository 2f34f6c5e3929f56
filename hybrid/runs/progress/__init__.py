"""The display of a live run, for a terminal, a log file or a notebook."""
