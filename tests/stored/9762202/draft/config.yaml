out: draft
seed: 0
cpus: null
gpus: 0
address: null
executor: inline
item_timeout: null
quiet: true
inputs:
- inputs/proteins.fasta
pairs: []
db:
- inputs/database.fasta
search: pyhmmer
search_only: false
alignment_cache: alignments
single_sequence: false
model: null
esm: 8M
weights: null
models:
- 1
- 2
- 3
- 4
- 5
seeds: 1
recycles: null
early_stop: null
max_msa: null
precision: auto
relax: false
plots: true
mmcif: false
