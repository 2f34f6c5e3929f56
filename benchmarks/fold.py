"""AlphaFold2 against ColabFold on random parameters of the full size; the draft's throughput; the search's scaling.

    python benchmarks/fold.py WORK --colabfold ENV/bin/colabfold_batch --data FOLDER [--rows speed search]

Each result is printed and appended to WORK/results.jsonl as it comes. ColabFold 1.6.3 needs an environment of its own;
it is given alignments, and its server's address is a closed local port. FOLDER is the one of `draft.py`.
"""

import argparse
import functools
import json
import os
import pickle
import random
import shutil
import socket
import subprocess
import sys
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import gemmi
import numpy as np
import psutil
import random_parameters

from hybrid.fold.msa import Alignment, Msa

RESIDUES = "ACDEFGHIKLMNPQRSTVWY"
LENGTHS = np.linspace(30, 80, 16).round().astype(int)
HYBRID = [str(Path(sys.executable).with_name("hybrid")), "run", "fold", "--quiet"]
SCORES = {"plddt", "pae", "max_pae", "ptm", "iptm"}
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "PJRT_NPROC"), "1")
# colabfold_batch has no flag for its precision.
IN_FLOAT32 = "import colabfold.batch as b, functools; b.run = functools.partial(b.run, use_bfloat16=False); b.main()"
# ColabFold's template features for each sequence in argv[3:], from the files in argv[1], into argv[2].
THEIR_TEMPLATES = """
import pickle, sys, colabfold.batch as b
b.mk_hhsearch_db(sys.argv[1])
with open(sys.argv[2], "wb") as file:
    pickle.dump([b.mk_template(f">q\\n{chain}\\n", sys.argv[1], chain) for chain in sys.argv[3:]], file)
"""


def mutant(rng, sequence, rate, letters=RESIDUES):
    return "".join(rng.choice(letters) if rng.random() < rate else letter for letter in sequence)


def family(length, depth=100, seed=0):
    """A random protein, with homologs that have substitutions, gaps and insertions."""
    return homologs("".join(random.Random(int(length)).choices(RESIDUES, k=length)), depth, seed)


def homologs(query, depth=100, seed=0):
    rng = random.Random(seed)
    rows = [mutant(rng, query, 0.4, RESIDUES + "--") for _ in range(depth)]
    rows = [row[:9] + "gs" * (number % 3) + row[9:] for number, row in enumerate(rows)]
    return Alignment(query, tuple(f"homolog{number}" for number in range(depth)), tuple(rows))


def examples():
    monomer, first, second = family(50), family(24), family(31)
    chains = (first.query, second.query)
    return {
        "monomer": Msa((monomer.query,), (monomer,)),
        "complex": Msa(chains, (first, second), (family(24, 20, seed=1), family(31, 20, seed=2))),
    }


def ca_positions(path):
    model = gemmi.read_structure(str(path))[0]
    return np.array([residue["CA"][0].pos.tolist() for chain in model for residue in chain])


class Bench:
    def __init__(self, args):
        self.args, self.work, self.weights = args, args.work, args.work / "weights"
        self.closed_port = socket.socket()
        self.closed_port.bind(("127.0.0.1", 0))

    def record(self, row, **figures):
        line = json.dumps({"row": row, **figures}, default=float)
        print(line, flush=True)
        with (self.work / "results.jsonl").open("a") as file:
            print(line, file=file)

    def fresh(self, name):
        shutil.rmtree(self.work / name, ignore_errors=True)
        (self.work / name).mkdir(parents=True)
        return self.work / name

    def timed(self, command, cache=None, environment=(), watch=None):
        """Seconds for the whole process. With no `cache`, JAX keeps nothing that it compiles."""
        jax = {"JAX_COMPILATION_CACHE_DIR": str(cache)} if cache else {"JAX_ENABLE_COMPILATION_CACHE": "false"}
        jax["HYBRID_CACHE"] = str(cache or self.fresh("no cache"))
        began = time.perf_counter()
        with (self.work / "log.txt").open("a") as log:
            process = psutil.Popen(
                list(map(str, command)), env=os.environ | jax | dict(environment), stdout=log, stderr=log
            )
            while watch and process.poll() is None:
                watch(process)
                time.sleep(0.5)
            if process.wait():
                raise subprocess.CalledProcessError(process.returncode, f"{command}; see {log.name}")
        return round(time.perf_counter() - began, 1)

    def hybrid(self, inputs, out, cache, *flags, recycles=0, models=(3,)):
        random_parameters.make(self.weights)
        settings = [
            "--models",
            ",".join(map(str, models)),
            "--recycles",
            recycles,
            "--max-msa",
            "16:32",
            "--no-plots",
            *flags,
        ]
        return self.timed([*HYBRID, inputs, "--out", out, "--weights", self.weights, *settings], cache)

    def colabfold(self, inputs, out, cache, *flags, recycles=0, models=(3,), float32=False):
        random_parameters.make(self.weights)
        program = [self.args.colabfold.with_name("python"), "-c", IN_FLOAT32] if float32 else [self.args.colabfold]
        settings = ["--num-models", len(models), "--model-order", ",".join(map(str, models)), *flags]
        settings += ["--num-recycle", recycles, "--max-msa", "16:32"]
        settings += ["--skip-output", "plots", "--host-url", f"http://127.0.0.1:{self.closed_port.getsockname()[1]}"]
        seconds = self.timed([*program, inputs, out, "--data", self.weights, *settings], cache)
        # It exits with 0 even if every query failed.
        assert len(list(out.glob("*.pdb"))) == len(models) * (len(list(inputs.iterdir())) if inputs.is_dir() else 1)
        return seconds

    def compare(self, row, name, msa, precision, ours=(), theirs=(), models=(3,)):
        """CA positions, with no superposition, after one recycle. `ours` and `theirs` are further flags."""
        a3m, cache = self.work / f"{name}.a3m", self.work / "cache"
        our_run, their_run = self.fresh("ours"), self.fresh(f"{row}_{name}_{precision}")
        a3m.write_text(msa.a3m())
        self.colabfold(a3m, their_run, cache, *theirs, recycles=1, models=models, float32=precision == "float32")
        flags = ["--precision", precision, "--executor", "inline", *ours]
        self.hybrid(a3m, our_run, cache, *flags, recycles=1, models=models)
        folders = their_run, our_run / "models" / name
        tags = [sorted(path.stem.partition("_model_")[2] for path in folder.glob("*.pdb")) for folder in folders]
        assert tags[0] == tags[1], tags
        for tag in tags[0]:
            a, b = (json.loads(next(folder.glob(f"*_scores_*_model_{tag}.json")).read_text()) for folder in folders)
            expected, found = (ca_positions(next(folder.glob(f"*_model_{tag}.pdb"))) for folder in folders)
            errors = np.abs(expected - found)
            self.record(
                f"{row}, {name}, {precision}, model_{tag}",
                worst_ca=np.linalg.norm(errors, axis=1).max(),
                # ColabFold writes its atoms in float16, whatever it computes in.
                beyond_its_rounding=(errors - np.abs(np.spacing(expected.astype(np.float16))) / 2).max(),
                farthest_coordinate=np.abs(expected).max(),
                **{key: np.abs(np.subtract(a[key], b[key])).max() for key in a.keys() & b.keys() & SCORES},
            )
        return folders

    def agreement(self):
        for precision in self.args.precisions:
            for name, msa in examples().items():
                self.compare("agreement", name, msa, precision)

    def dropout(self):
        for precision in self.args.precisions:
            for name, msa in examples().items():
                self.compare("dropout", name, msa, precision, ["--use-dropout"], ["--use-dropout"])

    def template_folder(self, *entries):
        """ColabFold writes beside its templates, so it gets copies. It also needs names of four characters."""
        folder = self.fresh("template files")
        for entry in entries:
            shutil.copy(self.args.data / f"structures/{entry}_A.pdb", folder / f"{entry.lower()}.pdb")
        return folder

    def template_features(self, folder, chains):
        """For each chain, ColabFold's features and our templates."""
        from hybrid.fold.templates.matching import Matcher
        from hybrid.fold.templates.sources import read_sources

        own, theirs = read_sources([folder], False, None).own, self.work / "templates.pickle"
        self.timed([self.args.colabfold.with_name("python"), "-c", THEIR_TEMPLATES, folder, theirs, *chains])
        ours = [list(Matcher(Alignment(chain)).templates(own, keep_unresolved=False)) for chain in chains]
        return zip(pickle.loads(theirs.read_bytes()), ours, strict=True)

    def templates(self):
        """1GUU is the template of variants of itself: with a tag and substitutions, and cut short with an insertion."""
        from hybrid.fold.alphafold.features import template_arrays

        residues = gemmi.read_structure(str(self.args.data / "structures/1GUU_A.pdb"))[0][0]
        known = gemmi.one_letter_code([residue.name for residue in residues])
        first = "GS" + known[:8] + mutant(random.Random(0), known[8:-8], 0.2) + known[-8:]
        second = known[3:21] + "PP" + known[21:40]
        pairs = zip((first, second), self.template_features(self.template_folder("1GUU"), [first, second]), strict=True)
        for chain, (theirs, ours) in pairs:
            differences = {
                name: np.abs(theirs[name] - array).max() for name, array in template_arrays(chain, ours).items()
            }
            self.record(
                f"template features, {len(chain)} residues",
                templates=[len(ours), len(theirs["template_aatype"])],
                **differences,
            )
        paired = homologs(first, 20, seed=1), homologs(second, 20, seed=2)
        cases = {
            "monomer": (Msa((first,), (homologs(first),)), (1, 3)),
            "complex": (Msa((first, second), (homologs(first), homologs(second)), paired), (3,)),
        }
        for precision in self.args.precisions:
            for name, (msa, models) in cases.items():
                ours = ["--template-path", self.args.data / "structures/1GUU_A.pdb"]
                theirs = ["--templates", "--custom-template-path", self.template_folder("1GUU")]
                self.compare("templates", name, msa, precision, ours, theirs, models)

    def padding(self):
        from hybrid.fold.alphafold.features import make_features
        from hybrid.fold.alphafold.inputs import Uploader
        from hybrid.fold.alphafold.network import Network
        from hybrid.fold.alphafold.settings import MONOMER, MULTIMER

        random_parameters.make(self.weights)
        for (name, msa), settings in zip(examples().items(), (MONOMER, MULTIMER), strict=True):
            features = make_features(msa, replace(settings, clusters=16, extra=32, recycles=1, precision="float32"), 0)
            a, b = (
                Network(self.weights).predict([Uploader().upload(features, n)], 3)[0] for n in (len(features.order), 64)
            )
            self.record(
                f"padded to 64, {name}",
                worst_atom=np.nanmax(np.linalg.norm(a.positions - b.positions, axis=-1)),
                plddt=np.abs(a.plddt - b.plddt).max(),
                pae=np.abs(a.pae - b.pae).max(),
                ptm=abs(a.ptm - b.ptm),
                ranking=abs(a.ranking() - b.ranking()),
            )

    def proteins(self):
        folder = self.fresh("proteins")
        for length in LENGTHS:
            (folder / f"p{length}.a3m").write_text(family(length).a3m())
        return folder

    def speed(self):
        programs = {"hybrid": self.hybrid, "colabfold_batch": self.colabfold}
        programs["colabfold_batch in float32"] = functools.partial(self.colabfold, float32=True)
        for name, program in programs.items():
            cache = self.fresh(f"{name}_cache")
            for state in ("cold", "warm"):
                self.record(f"{name}, {state}", seconds=program(self.proteins(), self.fresh(f"{name}_{state}"), cache))

    def features(self):
        """A monomer's, with the default settings, beside AlphaFold's own input pipeline."""
        from alphafold.data import parsers, pipeline
        from alphafold.model import config, features

        from hybrid.fold.alphafold.features import make_features
        from hybrid.fold.alphafold.settings import MONOMER

        def ours(alignment):
            made = make_features(Msa((alignment.query,), (alignment,)), MONOMER, seed=0)
            return made.arrays | made.samples

        def theirs(alignment):
            raw = pipeline.make_sequence_features(alignment.query, "query", len(alignment.query))
            raw |= pipeline.make_msa_features([parsers.parse_a3m(alignment.a3m())])
            return features.np_example_to_features(raw, config.model_config("model_3_ptm"), 0)

        alignment = family(500, depth=10_000)
        for name, make in (("hybrid", ours), ("alphafold", theirs)):
            make(family(20))
            began = time.process_time()
            size = sum(array.nbytes for array in make(alignment).values())
            self.record(f"features, {name}", core_seconds=time.process_time() - began, megabytes=size / 1e6)

    def baseline(self):
        """One colabfold_batch per protein, with no cache. A sample takes the middle of equal runs of lengths."""
        folder, count = self.proteins(), self.args.sample
        lengths = [LENGTHS[len(LENGTHS) * (2 * index + 1) // (2 * count)] for index in range(count)]
        seconds = {int(n): self.colabfold(folder / f"p{n}.a3m", self.fresh("theirs"), cache=None) for n in lengths}
        self.record("one process per protein", seconds=seconds, for_all=np.mean([*seconds.values()]) * len(LENGTHS))

    def draft_calls(self, count, *flags):
        """Fold mutants of the domains of 65 to 96 residues, which share a bucket and so a cost."""
        from hybrid.fold.inputs.queries import read_queries

        domains = [query.chains[0] for query in read_queries([self.args.data / "domains.fasta"]).queries]
        domains, rng, out = [one for one in domains if 64 < len(one) <= 96], random.Random(0), self.fresh("draft")
        queries = self.work / "draft.fasta"
        queries.write_text("".join(f">q{n}\n{mutant(rng, domains[n % len(domains)], 0.1)}\n" for n in range(count)))
        search = ["--db", self.args.data / "databases/pfam_homologs.fasta.gz", "--alignment-cache", self.fresh("msas")]
        seconds = self.timed([*HYBRID, queries, "--out", out, *search, *flags], self.work / "cache", ONE_THREAD)
        events = map(json.loads, (out / "events.jsonl").read_text().splitlines())
        return seconds, [event for event in events if event["event"] == "call"]

    def throughput(self):
        """Work is counted at its solo cost, from when every predictor is warm until the last protein starts."""
        count = self.args.proteins
        _, solo = self.draft_calls(max(count // 3, 3), "--executor", "inline")
        spent, items = Counter(), Counter()
        for index, call in enumerate(solo):
            # A stage's first call pays for its imports and its compile.
            stage = [other for other, event in enumerate(solo) if event["stage"] == call["stage"]]
            if index > stage[0] or len(stage) == 1:
                spent[call["stage"]] += call["seconds"]
                items[call["stage"]] += call["items"]
        costs = {stage: spent[stage] / items[stage] for stage in spent}

        def steady(calls):
            folds = [call for call in calls if call["stage"] == "predict"]
            start = max({call["replica"]: call["t"] for call in reversed(folds)}.values())
            end, work = max(call["t"] - call["seconds"] for call in folds), 0.0
            for call in calls:
                inside = min(call["t"], end) - max(call["t"] - call["seconds"], start)
                work += max(inside, 0) / max(call["seconds"], 1e-9) * call["items"] * costs[call["stage"]]
            return work / (end - start) / sum(costs.values())

        seconds, calls = self.draft_calls(count, "--cpus", 2)
        rate, allowed = steady(calls), 2 / sum(costs.values())
        self.record(
            f"draft, {count} proteins",
            solo_seconds=costs,
            steady_per_second=rate,
            of_allowed=rate / allowed,
            to_inline=rate / steady(solo),
            seconds=seconds,
            whole_process_of_allowed=count / seconds / allowed,
        )

    def search(self):
        rng, database, queries = random.Random(0), self.work / "database.fasta", self.work / "short.fasta"
        targets = ["".join(rng.choices(RESIDUES, k=100)) for _ in range(200)]
        database.write_text("".join(f">t{n}\n{target}\n" for n, target in enumerate(targets)))
        for count in (self.args.queries // 10, self.args.queries):
            queries.write_text("".join(f">q{n}\n{mutant(rng, targets[n % 200][:40], 0.2)}\n" for n in range(count)))
            peaks = Counter()

            def watch(process, peaks=peaks):
                try:
                    peaks["driver_mb"] = max(peaks["driver_mb"], process.memory_info().rss >> 20)
                    tree = sum(one.memory_full_info().pss for one in (process, *process.children(recursive=True)))
                    peaks["all_processes_mb"] = max(peaks["all_processes_mb"], tree >> 20)
                except psutil.NoSuchProcess:
                    pass

            flags = ["--search-only", "--db", database, "--alignment-cache", self.fresh("msas")]
            seconds = self.timed([*HYBRID, queries, "--out", self.fresh("searched"), *flags], watch=watch)
            self.record(f"search only, {count} queries", seconds=seconds, **peaks)


def main():
    rows = ["agreement", "templates", "dropout", "padding", "features", "speed", "baseline", "throughput", "search"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--colabfold", type=Path)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--rows", nargs="+", choices=rows, default=rows)
    parser.add_argument(
        "--precisions", nargs="+", default=["bfloat16", "float32"], help="for agreement, templates and dropout"
    )
    parser.add_argument("--sample", type=int, default=len(LENGTHS), help="proteins timed for baseline")
    parser.add_argument("--proteins", type=int, default=96, help="for throughput")
    parser.add_argument("--queries", type=int, default=20_000, help="for search")
    args = parser.parse_args()
    for flag, needing in (
        ("colabfold", {"agreement", "templates", "dropout", "speed", "baseline"}),
        ("data", {"throughput", "templates"}),
    ):
        if needing & set(args.rows) and not getattr(args, flag):
            parser.error(f"--{flag} is needed for {', '.join(sorted(needing & set(args.rows)))}")
    args.work.mkdir(parents=True, exist_ok=True)
    bench = Bench(args)
    for row in args.rows:
        getattr(bench, row)()


if __name__ == "__main__":
    main()
