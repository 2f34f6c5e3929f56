"""Object storage. Stages, solvers and simulators read files, so a URL stands for a copy on this machine's disk.

An input's copy is made by `inputs`. A run writes in a working copy, which `mirror` commits to the bucket through the
log of `commits`. Code that reads a run folder goes through `access`, since a working copy holds only some of its files.
"""
