"""Templates, with AlphaFold's own featuriser and runner as oracles. `benchmarks/fold.py` compares with ColabFold."""

import gzip
import json
import random
from dataclasses import replace
from datetime import date

import gemmi
import numpy as np
import pytest
from alphafold.common import residue_constants
from alphafold.data import feature_processing, parsers, pipeline, pipeline_multimer, templates
from alphafold.model import config as configs
from alphafold.model import model, utils

import hybrid.fold
from hybrid.errors import UsageError
from hybrid.fold import FoldConfig
from hybrid.fold.alphafold.features import make_features, template_arrays
from hybrid.fold.alphafold.inputs import Uploader
from hybrid.fold.alphafold.network import Network
from hybrid.fold.alphafold.plan import Order, Plan
from hybrid.fold.alphafold.settings import MONOMER, MULTIMER
from hybrid.fold.inputs.query import Query
from hybrid.fold.msa import Alignment, Msa, TemplateHit
from hybrid.fold.search.stages import Aligned
from hybrid.fold.structure import Structure
from hybrid.fold.templates import sources
from hybrid.fold.templates.matching import Matcher
from hybrid.fold.templates.sources import read_sources
from hybrid.fold.templates.stages import MatchTemplates
from hybrid.fold.templates.structures import read_chains
from hybrid.pipelines import Context
from tests.fold import msa_server

UBIQUITIN = "MQIFVKTLTGKTITLEVEPSDTIENVKAKIQDKEGIPPDQQRLIFAGKQLEDGRTLSDYNIQKESTLHLVLRLRGG"
PROTEIN_G = "MTYKLILNGKTLKGETTTEAVDAATAEKVFKQYANDNGVDGEWTYDDATKTFTVTE"
CAGE, HAIRPIN, HELIX = "NLYIQWLKDGGPSSGRPPPS", "GYDPETGTWG", "AEAAKEA"
# Ubiquitin with a tag, a substitution, a deletion and an insertion.
QUERY_ROW = "PPMQIFVKTLTGKTITLEVEPSDTIWNVKAKIQDKEGIPPDQQRLIFAGK---DGRTLSDYNIQCCKESTLHLVLRLRGG"
KNOWN_ROW = "--MQIFVKTLTGKTITLEVEPSDTIENVKAKIQDKEGIPPDQQRLIFAGKQLEDGRTLSDYNIQ--KESTLHLVLRLRGG"
VARIANT = QUERY_ROW.replace("-", "")
# The shape is that of test_alphafold.py.
SINGLE = replace(MONOMER, clusters=4, extra=8, recycles=1, templates=True)


def pdb(*chains, seed=0):
    """One of our own files: every atom, scattered round a random walk of CA atoms."""
    rng, types = np.random.default_rng(seed), [residue_constants.restype_order[letter] for letter in "".join(chains)]
    steps = rng.standard_normal((len(types), 1, 3))
    walk = np.cumsum(3.8 * steps / np.linalg.norm(steps, axis=-1, keepdims=True), axis=0)
    atoms = walk + rng.standard_normal((len(types), 37, 3)) * (np.arange(37) != 1)[:, None]
    atoms[residue_constants.STANDARD_ATOM_MASK[types] == 0] = np.nan
    return Structure(chains, tuple(residue_constants.atom_types), atoms, np.zeros(len(types))).pdb()


def entry(*chains, released="2001-02-03", unresolved=(), seed=0):
    """An mmCIF file as the PDB's are, with the whole sequence and the dates of revisions."""
    structure = gemmi.read_pdb_string(pdb(*chains, seed=seed))
    structure.setup_entities()
    for chain, sequence in zip(structure[0], chains, strict=True):
        entity = structure.get_entity_of(chain.get_polymer())
        entity.full_sequence = gemmi.expand_one_letter_sequence(sequence, gemmi.ResidueKind.AA)
    structure.assign_label_seq_id()
    for index in reversed(unresolved):
        del structure[0][0][index]
    document = structure.make_mmcif_document()
    names = list(residue_constants.restype_3to1)
    document[0].set_mmcif_category("_chem_comp", {"id": names, "type": ["L-peptide linking"] * 20})
    document[0].set_mmcif_category("_pdbx_audit_revision_history", {"revision_date": ["2024-01-01", released]})
    return document.as_string()


def matched(query, text, rows=(), keep_unresolved=False):
    alignment = Alignment(query, ("h",) * len(rows), tuple(rows))
    return list(Matcher(alignment).templates(read_chains(text, "1abc"), keep_unresolved))


def alphafolds(folder, text, query_row, known_row, chain="A"):
    """AlphaFold's features for an alignment that is given."""
    folder.mkdir(exist_ok=True)
    (folder / "1abc.cif").write_text(text)
    query, known = (
        np.where([a != "-" for a in row], np.cumsum([a != "-" for a in row]), -1) for row in (query_row, known_row)
    )
    hit = parsers.TemplateHit(0, f"1abc_{chain}", 1, 1.0, query_row, known_row, list(query), list(known))
    featurizer = templates.HhsearchHitFeaturizer(str(folder), "2100-01-01", 4, "no kalign", None, None)
    return dict(featurizer.get_templates(query_row.replace("-", ""), [hit]).features)


def with_lines(text, change):
    return "".join(change(line) if line.startswith("ATOM") else line for line in text.splitlines(keepends=True))


def number(line):
    return int(line[22:26])


def test_a_homolog_has_the_features_that_alphafold_gives_the_true_alignment(tmp_path):
    text = entry(UBIQUITIN, PROTEIN_G, unresolved=range(30, 34))
    ours, theirs = matched(VARIANT, text, keep_unresolved=True), alphafolds(tmp_path, text, QUERY_ROW, KNOWN_ROW)
    assert [template.name for template in ours] == ["1abc_A"]
    for name, array in template_arrays(VARIANT, ours).items():
        np.testing.assert_array_equal(array, theirs[name])


def test_a_complex_has_the_template_features_of_alphafolds_own_pipeline(tmp_path):
    text, chains, each = entry(PROTEIN_G, UBIQUITIN), (VARIANT, VARIANT, PROTEIN_G), {}
    rows = {VARIANT: (QUERY_ROW, KNOWN_ROW, "B"), PROTEIN_G: (PROTEIN_G, PROTEIN_G, "A")}
    for name, chain in zip("ABC", chains, strict=True):
        msa = pipeline.make_msa_features([parsers.parse_a3m(f">q\n{chain}\n")])
        raw = pipeline.make_sequence_features(chain, name, len(chain)) | msa | alphafolds(tmp_path, text, *rows[chain])
        raw |= {f"{key}_all_seq": value for key, value in msa.items() if key != "num_alignments"}
        each[name] = pipeline_multimer.convert_monomer_features(raw, name)
    theirs = feature_processing.pair_and_merge(pipeline_multimer.add_assembly_features(each))
    alone = tuple(map(Alignment, rows))
    ours = make_features(Msa(chains, alone, alone), MULTIMER, 0, {chain: matched(chain, text) for chain in rows}).arrays
    for name in ("template_aatype", "template_all_atom_positions", "template_all_atom_mask"):
        np.testing.assert_array_equal(ours[name], theirs[name])


def as_selenomethionine(line):
    return "HETATM" + line[6:].replace("MET", "MSE").replace(" SD ", "SE  ") if "MET" in line else line


def with_alternatives(line):
    minor = f"{line[:16]}A{line[17:30]}  99.000{line[38:54]}  0.40{line[60:]}"
    return f"{minor}{line[:16]}B{line[17:54]}  0.60{line[60:]}" if number(line) == 5 else line


def with_insertion_codes(line):
    """27, 27A, 27B, 27C, then 31."""
    return f"{line[:22]}  27{'ABC'[number(line) - 28]}{line[27:]}" if 28 <= number(line) <= 30 else line


LIGANDS = "".join(
    f"HETATM 9000 {atom:4} {name:>3} A{place:4}       1.000   2.000   3.000  1.00  0.00\n"
    for atom, name, place in [("CA", "CA", 200), (" O", "HOH", 201), *[(a, "GLU", 202) for a in (" N", " CA", " C")]]
)
CLEAN = pdb(UBIQUITIN)
ATOMS = "".join(line for line in CLEAN.splitlines(keepends=True) if line.startswith("ATOM"))
AS_SAVED = {
    "selenomethionine": with_lines(CLEAN, as_selenomethionine),
    "alternatives": with_lines(CLEAN, with_alternatives),
    "insertion codes": with_lines(CLEAN, with_insertion_codes),
    "ligands": f"{ATOMS}TER\n{LIGANDS}END\n",
    "models": f"MODEL        1\n{ATOMS}ENDMDL\nMODEL        2\n{pdb(UBIQUITIN, seed=1)}".replace("END ", "ENDMDL"),
    "a TER inside": with_lines(ATOMS, lambda line: "TER\n" * (number(line) == 9 and " N  " in line) + line),
    "simulation": with_lines(
        CLEAN, lambda line: f"{line[:21]} {line[22:54]}\n".replace("HIS", "HSD").replace("CD1 ILE", "CD  ILE")
    ),
    "old columns": with_lines(CLEAN, lambda line: line[:72] + "1UBQ 123\n"),
    "stale SEQRES": "SEQRES   1 A    3  MET GLN ILE\n" + CLEAN,
    "Windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "mmCIF": entry(UBIQUITIN),
    "bare mmCIF": "# saved\n" + gemmi.read_pdb_string(CLEAN).make_mmcif_document().as_string(),
}


@pytest.mark.parametrize("form", AS_SAVED)
def test_a_file_as_people_save_it_gives_what_the_clean_one_gives(tmp_path, form):
    (tmp_path / "My model.PDB.gz").write_bytes(gzip.compress(AS_SAVED[form].encode()))
    (chain,), (clean,) = read_sources([tmp_path], False, None).own, read_chains(CLEAN, "clean")
    assert (chain.name, chain.sequence) == ("My model_A", UBIQUITIN)
    np.testing.assert_array_equal(chain.positions(), clean.positions())


def test_a_missing_loop_keeps_the_register_with_no_seqres():
    (template,) = matched(VARIANT, with_lines(CLEAN, lambda line: "" if 31 <= number(line) <= 38 else line))
    (whole,) = matched(VARIANT, CLEAN)
    assert template.residues == whole.residues[:32] + "-" * 8 + whole.residues[40:]


def test_the_alignment_finds_a_homolog_too_remote_for_the_query_alone():
    rng = random.Random(0)

    def blend(share):
        return "".join(a if rng.random() < share else b for a, b in zip(PROTEIN_G, UBIQUITIN, strict=False))

    rows = [row[:9] + "gou" + row[9:] for row in map(blend, [0.5] * 50)]
    assert not matched(UBIQUITIN[:56], pdb(PROTEIN_G))
    assert PROTEIN_G[5:-5] in matched(UBIQUITIN[:56], pdb(PROTEIN_G), rows)[0].residues


def test_parts_of_a_match_are_one_template_and_a_repeat_is_used_once():
    (both,) = matched(UBIQUITIN + PROTEIN_G, pdb(UBIQUITIN + "P" * 300 + PROTEIN_G))
    assert both.residues.count("-") < 6
    (once,) = matched(VARIANT, pdb(UBIQUITIN * 2))
    assert once.residues == matched(VARIANT, CLEAN)[0].residues


def test_a_peptide_is_matched_by_its_exact_sequence():
    assert [template.residues for template in matched("AEA", pdb(HELIX))] == ["AEA"]


def run_stage(paths, latest, *chains, hits=()):
    stage, context = MatchTemplates(read_sources(paths, bool(hits), latest)), Context()
    stage.setup(context)
    msa = Msa(chains, tuple(map(Alignment, dict.fromkeys(chains))))
    (done,) = stage([Aligned(None, msa, Order(SINGLE, 0, (), {}), {chains[0]: hits})])
    return json.loads(done.order.template_names(chains)), context.effects.warnings


def test_own_templates_go_first_and_found_ones_fill_up_to_four_from_before_the_date(tmp_path, capsys):
    (tmp_path / "mine.pdb").write_text(pdb(UBIQUITIN[:40]))
    (tmp_path / "new.pdb").write_text("REVDAT   2   01-JAN-24\nREVDAT   1   02-OCT-21\n" + CLEAN)
    days = {
        "1new": "2021-10-01",
        "1old": "2021-09-30",
        "2old": "1999-01-01",
        "3old": "1999-01-01",
        "4old": "1999-01-01",
    }
    hits = [TemplateHit("1bad", "A", b"cut off"), TemplateHit("2bad", "Z", gzip.compress(entry(CAGE).encode()))]
    hits += [
        TemplateHit(name, "B", gzip.compress(entry(CAGE, UBIQUITIN, released=day).encode()))
        for name, day in days.items()
    ]
    names, warnings = run_stage([tmp_path], "2021-09-30", VARIANT, HAIRPIN, VARIANT, hits=hits)
    used = ["mine_A", "1old_B", "2old_B", "3old_B"]
    assert names == {"A": used, "B": [], "C": used}
    assert [warning.split()[2] for warning in warnings] == ["1bad_A", "2bad_Z"]
    too_new, undated = capsys.readouterr().err.splitlines()
    assert "left out" in too_new and too_new.endswith("new.pdb")
    assert "release date" in undated and undated.endswith("mine.pdb")
    assert read_chains((tmp_path / "new.pdb").read_text(), "new")[0].released == date(2021, 10, 2)


def test_templates_that_match_no_chain_of_a_query_get_a_warning(tmp_path):
    (tmp_path / "g.pdb").write_text(pdb(PROTEIN_G))
    assert run_stage([tmp_path], None, UBIQUITIN, PROTEIN_G) == ({"A": [], "B": ["g_A"]}, [])
    names, (warning,) = run_stage([tmp_path], None, UBIQUITIN)
    assert names == {"A": []}
    assert "nothing in --template-path matches any chain of MQIF" in warning


@pytest.mark.parametrize(
    ("name", "content", "latest", "message"),
    [
        ("a.pdb", b"", None, "a.pdb: it has no protein atoms"),
        ("a.pdb", "".join(LIGANDS.splitlines(keepends=True)[:2]).encode(), None, "a.pdb: it has no protein atoms"),
        ("a.cif", entry(CAGE).encode()[:-900], None, "a.cif: it is not a valid PDB or mmCIF file"),
        ("a.cif.gz", gzip.compress(entry(CAGE).encode())[:500], None, "a.cif.gz: it is cut off"),
        ("a.txt", b"", None, "holds no file that ends in .pdb"),
        ("a.cif", entry(CAGE).encode(), "2001-02-02", "leaves no template: .*a.cif came out later"),
        ("a.cif", entry(CAGE).encode(), "03/02/2001", "give a day, as in 2021-09-30"),
        ("a.pdb", CLEAN.encode(), None, "over the limit of 50 residues"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_source_is_refused_with_its_cause(tmp_path, monkeypatch, name, content, latest, message):
    monkeypatch.setattr(sources, "MAX_RESIDUES", 50)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=message):
        read_sources([tmp_path], False, latest)


@pytest.mark.long
def test_settings_that_would_leave_templates_unused_are_refused_or_reported(tmp_path, weights, capsys):
    (tmp_path / "cage.pdb").write_text(pdb(CAGE))

    def plan(*queries, **settings):
        config = FoldConfig(**{"weights": weights, "db": (weights,), "template_path": (tmp_path,)} | settings)
        return Plan(config, [Query("q", "", chains) for chains in queries], on_gpu=False, replicas=1)

    with pytest.raises(UsageError, match="only models 1 and 2 read the templates"):
        plan((CAGE,), models=(3,))
    plan((CAGE,), (CAGE, CAGE), models=(3,))
    assert "only the complexes get templates" in capsys.readouterr().err
    with pytest.raises(UsageError, match="templates take 4 of the cluster rows"):
        plan((CAGE,), models=(1,), max_msa="4:8")
    with pytest.raises(UsageError, match="--max-template-date"):
        plan((CAGE,), models=(1,), template_path=(), max_template_date="2021-09-30")


def family(query):
    rng = random.Random(0)
    rows = ("".join(rng.choice("ASTKW-") if rng.random() < 0.5 else a for a in query) for _ in range(20))
    return Msa((query,), (Alignment(query, ("h",) * 20, tuple(rows)),))


def test_padding_adds_residues_with_no_atoms_and_no_templates():
    features = make_features(family(CAGE), SINGLE, 0, {CAGE: matched(CAGE, pdb(HAIRPIN, CAGE, CAGE))})
    padded = Uploader().upload(features, 23).arrays
    assert padded["template_mask"].tolist() == [1, 1, 0, 0]
    for name in ("aatype", "all_atom_positions", "all_atom_masks", "pseudo_beta", "pseudo_beta_mask"):
        within, beyond = np.split(padded[f"template_{name}"], [20], axis=1)
        np.testing.assert_array_equal(within, features.arrays[f"template_{name}"])
        assert beyond.shape[:2] == (4, 3) and not beyond.any()


@pytest.mark.long
@pytest.mark.usefixtures("quick_compiles")
def test_with_a_template_dropout_and_an_unknown_residue_a_monomer_is_what_alphafolds_runner_predicts(tmp_path, weights):
    query, text = CAGE.replace("DG", "DX"), entry(CAGE, unresolved=[15])
    config = configs.model_config("model_1_ptm")
    config.data.eval.max_msa_clusters, config.data.common.max_extra_msa = 8, 8
    config.model.num_recycle = config.data.common.num_recycle = 1
    config.model.global_config.update(bfloat16=False, subbatch_size=4096, eval_dropout=True)
    config.model.embeddings_and_evoformer.update(evoformer_num_block=1, extra_msa_stack_num_block=1)
    runner = model.RunModel(config, utils.flat_params_to_haiku(np.load(weights / "params_model_1_ptm.npz")))
    raw = pipeline.make_sequence_features(query, "x", 20) | alphafolds(tmp_path, text, query, CAGE)
    raw |= pipeline.make_msa_features([parsers.parse_a3m(family(query).a3m())])
    theirs = runner.predict(runner.process_features(raw, random_seed=7), random_seed=7)[0]["structure_module"]

    network, settings = Network(weights), replace(SINGLE, dropout=True)
    ours, bare = (
        network.predict([Uploader().upload(make_features(family(query), settings, 7, {query: found}), 20)], 1)[0]
        for found in (matched(query, text, keep_unresolved=True), [])
    )
    present = theirs["final_atom_mask"].astype(bool)
    # Its results are in half precision.
    np.testing.assert_allclose(ours.positions[present], theirs["final_atom_positions"][present], atol=0.02)
    assert np.nanmax(np.abs(ours.positions - bare.positions)) > 1
    assert np.argwhere(np.isfinite(ours.positions[..., 0]) != present).tolist() == [[9, atom] for atom in range(5)]
    n, ca, c, cb, o = ours.positions[9, :5]
    bonds = np.linalg.norm([n - ca, c - ca, cb - ca, o - c], axis=1)
    assert bonds == pytest.approx([1.46, 1.53, 1.53, 1.23], abs=0.01)


@pytest.mark.long
@pytest.mark.usefixtures("quick_compiles")
def test_a_complex_is_folded_with_the_templates_that_a_server_finds(tmp_path, weights, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(msa_server, "PDB_CHAINS", {HAIRPIN: ["1new_B", "1old_B"]})
    days = {"1new": "2022-02-02", "1old": "2011-01-01"}
    monkeypatch.setattr(msa_server, "mmcif", lambda name: entry(CAGE, HAIRPIN, released=days[name]).encode())
    (tmp_path / "q.fasta").write_text(f">q\n{HELIX}:{HAIRPIN}:{HELIX}\n")

    def fold(server, day):
        settings = {"msa_server": server.url, "alignment_cache": tmp_path / "cache", "executor": "inline"}
        settings |= {"weights": weights, "models": 3, "recycles": 0, "max_msa": "4:8", "plots": False, "quiet": True}
        settings |= {"templates": True, "max_template_date": day, "kernels": "tuned"}
        folder = hybrid.fold.predict(tmp_path / "q.fasta", out=tmp_path / "run", **settings).folder
        names = json.loads((folder / "models/q/q_template_domain_names.json").read_text())
        return names, (folder / "structures/q.pdb").read_text()

    with msa_server.serve() as server:
        (names, structure), (no_names, without) = fold(server, "2021-09-30"), fold(server, "2001-01-01")
    assert (names, no_names) == ({"A": [], "B": ["1old_B"], "C": []}, {"A": [], "B": [], "C": []})
    assert structure != without


@pytest.mark.long
@pytest.mark.usefixtures("quick_compiles")
def test_a_run_names_its_templates_and_is_redone_only_if_their_atoms_change(tmp_path, weights):
    (tmp_path / "known").mkdir()

    def fold(sequence, **settings):
        (tmp_path / "q.a3m").write_text(sequence.a3m())
        settings |= {"weights": weights, "recycles": 1, "plots": False, "quiet": True, "executor": "inline"}
        settings["kernels"] = "tuned"
        folder = hybrid.fold.predict(tmp_path / "q.a3m", out=tmp_path / "run", **settings).folder
        names = [json.loads(path.read_text()) for path in folder.glob("models/q/q_template_domain_names.json")]
        folded = json.loads((folder / "summary.json").read_text())["stages"]["predict"]["items"]
        return names, folded, (folder / "structures/q.pdb").read_text()

    (tmp_path / "known/first.pdb").write_text(pdb(HAIRPIN, CAGE))
    settings = {"template_path": tmp_path / "known", "models": 1, "max_msa": "8:8", "use_dropout": True}
    names, folded, first = fold(family(CAGE), **settings)
    assert (names, folded) == ([{"A": ["first_B"]}], 1)
    (tmp_path / "known/first.pdb").rename(tmp_path / "known/second.pdb")
    assert fold(family(CAGE), **settings) == ([{"A": ["second_B"]}], 0, first)
    (tmp_path / "known/second.pdb").write_text(pdb(HAIRPIN, CAGE, seed=1))
    assert fold(family(CAGE), **settings)[2] != first
    assert fold(family(CAGE), models=1, max_msa="4:8")[0] == []
