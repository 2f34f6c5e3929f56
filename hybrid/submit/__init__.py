"""`hybrid submit`: a run as a job of Ray's Jobs API, from a machine that shares no disk with the cluster.

On the sending machine, `package` zips the inputs together with an order that says what to run. On the head node, `head`
runs that command on the unpacked inputs, and writes its output to the job's log in the format of `protocol`. The
sender's `client` follows the log, and `outputs` brings the results back. `run` does all that for a `Pipeline`.
"""

from hybrid.submit.api import run

__all__ = ["run"]
