out: sat
seed: 0
cpus: null
gpus: 0
address: null
executor: inline
item_timeout: null
quiet: true
inputs:
- inputs/formulas
timeout: null
proof: null
lanes:
- cdcl
objective: product
strict: false
exit_zero: true
