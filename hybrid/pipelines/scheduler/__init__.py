"""The scheduler: a state machine that takes events and gives decisions.

It does no I/O, reads no clock and never opens a payload. `messages` is its whole vocabulary, and `core` its entry.
`flow` knows where items go, `dispatch` who runs next, `elastic` how many replicas there are, and `faults` what follows
when something goes wrong.
"""
