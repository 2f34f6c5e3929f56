out: alphafold2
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
esm: 150M
weights: weights
models:
- 3
seeds: 1
recycles: 1
early_stop: null
max_msa: '4:8'
precision: auto
relax: false
plots: false
mmcif: false
