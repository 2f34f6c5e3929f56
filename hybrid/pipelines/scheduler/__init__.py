"""The scheduler: a state machine that takes events and gives decisions.

It does no I/O, reads no clock and never opens a payload. `messages` is its whole vocabulary, and `core` its entry.
`flow` knows where items go, and `dispatch` who runs next.
"""
