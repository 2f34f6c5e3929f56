"""Our search of ColabFold's databases against `colabfold_search`, and our client of its server against ColabFold's.

    python benchmarks/fold_colabfold_search.py WORK --colabfold ENV/bin [--rows folder indexed server]

ColabFold 1.6.3 needs an environment of its own. The databases are generated, and the server is the tests' own, on
loopback. The exit code is 1 if any alignment differs.

`colabfold_search` passes three flags that MMseqs2 release 14 lacks, so on that release it gets a wrapper that drops
them. `--prefilter-mode 0` is what 14 always does. Without `--pairing-mode` and `--pairing-dummy-mode` it pairs
completely, which for two chains is the same as greedily.
"""

import argparse
import json
import random
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from hybrid.fold.msa import Msa, distinct
from hybrid.fold.search.colabfold import ColabFoldDatabases, ColabFoldSearch
from hybrid.fold.search.server import MsaServer
from tests.fold.colabfold_folder import ENVIRONMENTAL, ORPHAN, PDB, UNIREF, A, B, C, build_folder, mmseqs, protein
from tests.fold.msa_server import serve

D, E = protein(5, 180), protein(6, 320)
# The larger families are past the 1,000 rows at which ColabFold filters for diversity. Species recur, as paralogs.
SIZES = {A: 1500, B: 300, C: 90, D: 6000, E: 1200}
QUERIES = {
    **{f"monomer{number}": (chain,) for number, chain in enumerate([A, D, E, ORPHAN, D[:50] + "X" + D[51:], A + B])},
    **{"AB": (A, B), "AD": (A, D), "DDE": (D, D, E), "ABC": (A, B, C), "A_orphan": (A, ORPHAN)},
}
WRAPPER = """#!/bin/bash
kept=()
while (($#)); do
  case $1 in --prefilter-mode|--pairing-mode|--pairing-dummy-mode) shift ;; *) kept+=("$1") ;; esac
  shift
done
exec mmseqs "${kept[@]}"
"""
THEIR_CLIENT = """
import json, sys, time
from colabfold.colabfold import run_mmseqs2
time.sleep = lambda seconds: None
print(json.dumps([run_mmseqs2(**call, host_url=sys.argv[1], user_agent="benchmark") for call in json.load(sys.stdin)]))
"""


def records(a3m):
    """Headers as lists of words. ColabFold repeats the query above each database's rows, and we give it once."""
    lines = [line for line in a3m.splitlines() if line and not line.startswith("#")]
    found = [(header[1:].split(), row) for header, row in zip(lines[::2], lines[1::2], strict=True)]
    found = [(["101"] if words == ["query"] else words, row) for words, row in found]
    queries = {}
    return [
        ([] if words[0].isdigit() else words, row)
        for index, (words, row) in enumerate(found)
        if not words[0].isdigit() or queries.setdefault(row, index) == index
    ]


def timed(work):
    def cpu():
        return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))

    start, used = time.perf_counter(), cpu()
    result = work()
    return result, {"wall_s": round(time.perf_counter() - start, 1), "cpu_s": round(cpu() - used, 1)}


def our_search(folder):
    search = ColabFoldSearch(ColabFoldDatabases.find(folder), threads=1, pair_strategy="complete")
    chains = distinct(chain for query in QUERIES.values() for chain in query)
    complexes = [tuple(distinct(query)) for query in QUERIES.values() if len(query) > 1]
    found = dict(zip(chains, search.unpaired(chains, templates=True), strict=True))
    return found, dict(zip(complexes, search.paired(complexes), strict=True))


def their_search(args, folder, out):
    program = "mmseqs"
    if b"--pairing-mode" not in subprocess.run([program, "pairaln", "-h"], capture_output=True, check=False).stdout:
        (program := args.work / "mmseqs14").write_text(WRAPPER)
        program.chmod(0o755)
    shutil.rmtree(out, ignore_errors=True)
    (fasta := args.work / "queries.fasta").write_text("".join(f">{n}\n{':'.join(q)}\n" for n, q in QUERIES.items()))
    flags = f"--threads 1 --pairing_strategy 1 --use-templates 1 --db2 {PDB}".split()
    with (args.work / "colabfold_search.log").open("w") as log:
        command = [args.colabfold / "colabfold_search", fasta, folder, out, "--mmseqs", program, *flags]
        subprocess.run(command, stdout=log, stderr=log, check=True)


def compare_searches(args, indexed):
    folder, out = args.work / "databases", args.work / "theirs"
    shutil.rmtree(folder, ignore_errors=True)
    species = {chain: random.Random(chain).choices(range(1000, 1400), k=size) for chain, size in SIZES.items()}
    build_folder(folder, species, size=6)
    for name in (f"{UNIREF}_db", f"{ENVIRONMENTAL}_db", PDB) if indexed else ():
        mmseqs(folder, "createindex", name, "tmp", "--remove-tmp-files", 1, "--threads", 1)
    (found, paired), ours = timed(lambda: our_search(folder))
    _, theirs = timed(lambda: their_search(args, folder, out))
    equal, rows, pairs, hits = {}, 0, 0, 0
    for name, query in QUERIES.items():
        chains = tuple(distinct(query))
        msa = Msa(query, tuple(found[chain].alignment for chain in chains), paired.get(chains, ()))
        names = [f"{hit.entry}_{hit.chain}" for chain in chains for hit in found[chain].template_hits]
        table = [line.split() for line in (out / f"{name}_{PDB}.m8").read_text().splitlines()]
        their_names = [n for c in range(len(chains)) for n in [r[1] for r in table if r[0] == str(101 + c)][:20]]
        equal[name] = records(msa.a3m()) == records((out / f"{name}.a3m").read_text()) and names == their_names
        rows, pairs, hits = rows + msa.homologs, pairs + msa.pairs, hits + len(names)
    shutil.rmtree(folder)
    return equal, {"unpaired_rows": rows, "paired_rows": pairs, "template_hits": hits, "ours": ours, "theirs": theirs}


def compare_clients(args):
    shutil.rmtree(out := args.work / "client", ignore_errors=True)
    out.mkdir()
    chains = (A, ORPHAN, B)
    calls = {
        "env": {"use_templates": True},
        "all": {"use_env": False},
        "greedy": {"use_env": False, "use_pairing": True, "pairing_strategy": "greedy"},
        "complete": {"use_env": False, "use_pairing": True, "pairing_strategy": "complete"},
    }
    with serve("/api", progress=["PENDING", "RUNNING"]) as server:
        server.faults["submit"] = [(429, {"status": "RATELIMIT"})]
        arguments = json.dumps([{"x": chains, "prefix": str(out / "job"), **call} for call in calls.values()])
        command = [args.colabfold / "python", "-c", THEIR_CLIENT, server.url]
        done = subprocess.run(command, input=arguments, capture_output=True, text=True, check=True)
        theirs, their_requests = dict(zip(calls, json.loads(done.stdout), strict=True)), server.requests[1:]
        server.requests = []
        found = MsaServer(server.url).unpaired(chains, templates=True)
        ours = {
            "env": [each.alignment for each in found],
            "all": [each.alignment for each in MsaServer(server.url, environmental=False).unpaired(chains, False)],
            **{way: MsaServer(server.url, pair_strategy=way).paired([chains])[0] for way in ("greedy", "complete")},
        }
    theirs["env"], folders = theirs["env"]

    def names(a3m):
        return [(words[:1], row) for words, row in records(a3m)]

    equal = {name: [names(each.a3m()) for each in ours[name]] == list(map(names, theirs[name])) for name in calls}
    entries = [{path.stem for path in Path(folder).glob("*.cif")} if folder else set() for folder in folders]
    equal["templates"] = entries == [{hit.entry for hit in each.template_hits} for each in found]
    equal["requests"] = [request[:3] for request in server.requests] == [request[:3] for request in their_requests]
    return equal, {"requests": len(server.requests)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=lambda text: Path(text).absolute())
    parser.add_argument("--colabfold", type=Path, required=True)
    parser.add_argument("--rows", nargs="+", choices=(rows := ["folder", "indexed", "server"]), default=rows)
    args, differs = parser.parse_args(), False
    args.work.mkdir(parents=True, exist_ok=True)
    for row in args.rows:
        equal, figures = compare_clients(args) if row == "server" else compare_searches(args, row == "indexed")
        different = [name for name, same in equal.items() if not same]
        print(json.dumps({"row": row, "compared": len(equal), "different": different, **figures}), flush=True)
        differs |= bool(different)
    return int(differs)


if __name__ == "__main__":
    sys.exit(main())
