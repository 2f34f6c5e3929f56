"""What to do instead of each flag of `colabfold_batch` 1.6.3 that `hybrid run fold` spells otherwise, or lacks."""

import itertools

from hybrid.errors import UsageError

_FIXED_RELAX = "leave it out: --relax has one protocol, on CPU cores"
_NOT_SAVED = "leave it out: only structures and scores are saved"
_PDB_HITS = "use --templates with ColabFold's database folder as --db, or give the files as --template-path"
_PAIR_SCORES = "leave it out: every complex gets a chain-pair ipTM, though no actifpTM"

INSTEAD = {
    "--msa-only": "use --search-only",
    "--msa-mode": "use --no-environmental for mmseqs2_uniref, or --single-sequence",
    "--host-url": "use --msa-server URL",
    "--custom-template-path": "use --template-path PATH",
    "--custom-template-cache-path": "leave it out: --template-path builds no database",
    "--max-template-hits": "leave it out: the best four of 20 hits are used",
    **dict.fromkeys(("--pdb-hit-file", "--local-pdb-path"), _PDB_HITS),
    "--data": "use --weights DIR",
    "--num-recycle": "use --recycles N",
    "--recycle-early-stop-tolerance": "use --early-stop X",
    "--num-seeds": "use --seeds N",
    "--random-seed": "use --seed N",
    **dict.fromkeys(("--num-models", "--model-order"), "use --models, as in --models 1,2,3"),
    **dict.fromkeys(("--max-seq", "--max-extra-seq"), "use --max-msa CLUSTERS:EXTRA"),
    "--model-type": "leave it out: single chains get alphafold2_ptm, and complexes alphafold2_multimer_v3",
    "--num-ensemble": "use --seeds N, since there are no ensembles",
    "--initial-guess": "use --template-path PATH, since recycling always starts from nothing",
    "--disable-cluster-profile": "leave it out: cluster profiles are always used",
    **dict.fromkeys(("--calc-extra-ptm", "--no-use-probs-extra"), _PAIR_SCORES),
    **dict.fromkeys(("--amber", "--num-relax"), "use --relax, which relaxes the best model"),
    **dict.fromkeys(("--relax-max-iterations", "--relax-max-outer-iterations", "--use-gpu-relax"), _FIXED_RELAX),
    **dict.fromkeys(("--relax-tolerance", "--relax-stiffness"), _FIXED_RELAX),
    **dict.fromkeys(("--save-all", "--save-recycles"), _NOT_SAVED),
    **dict.fromkeys(("--save-single-representations", "--save-pair-representations"), _NOT_SAVED),
    **dict.fromkeys(("--skip-output", "--zip"), "use --no-plots and --keep-models N for fewer files"),
    "--jobname-prefix": "name the queries in the id column of a table",
    "--overwrite-existing-results": "use --force",
    **dict.fromkeys(("--sort-queries-by", "--recompile-padding"), "leave it out: order and padding are planned"),
    "--disable-unified-memory": "leave it out: it is off without --unified-memory",
    **dict.fromkeys(("--use-fast-kernels", "--use-pallas"), "use --kernels tuned"),
    "--no-use-fast-kernels": "use --kernels plain",
    **dict.fromkeys(("--kernel-backend", "--compile-mode"), "leave it out: --kernels auto chooses for the card"),
    "--debug-logging": "leave it out: the run folder's events.jsonl has every event",
    "--af3-json": "leave it out: AlphaFold 3's job files are read, but not written",
}


def refuse_colabfolds(argv: list[str]) -> None:
    """All of them in one error, so that a whole command is translated in one go."""
    flags = dict.fromkeys(word.partition("=")[0] for word in itertools.takewhile(lambda word: word != "--", argv))
    if advice := [f"{flag} is ColabFold's: {INSTEAD[flag]}" for flag in flags if flag in INSTEAD]:
        raise UsageError("; ".join(advice))
