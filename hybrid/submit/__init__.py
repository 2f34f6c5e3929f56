"""`hybrid submit`: a run as a job of Ray's Jobs API, from a machine that shares no disk with the cluster.

The sender packs the inputs (`package`) with an `order`. On the head node, `head` runs the command among them and
writes its output to the job's log as `lines`. The sender's `client` follows that, and brings back the `outputs`.
"""
