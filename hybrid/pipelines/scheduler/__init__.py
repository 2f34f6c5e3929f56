"""The scheduler: a state machine that takes events and gives decisions.

It does no I/O, reads no clock and never opens a payload. Read the modules in this order:

    messages     the events and the decisions
    scheduler    the entry: `handle` an event, then `decide`
    state        what is known of each input and item; `stages` has the same for each stage and replica
    routing      where an item goes next, with `queues`, `joins` and `results`
    dispatch     which stage gets a core, with `batching` for what it would run
    autoscaling  how many replicas each stage has, within its `allocation`
    checkpoints  keeping the stages' state in step with the ledger
    faults       retries, time limits, dead workers and lost nodes, with `node_health`
    invariants   what must hold after every decision
"""
