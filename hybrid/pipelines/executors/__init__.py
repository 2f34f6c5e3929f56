"""The ways to run a replica: on a Ray actor, in a child process, or inline."""
