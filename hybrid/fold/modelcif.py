"""A predicted structure as ModelCIF (Vallat et al. 2023): mmCIF, with the model's origin and its confidence."""

import statistics
from collections.abc import Iterable, Sequence

import gemmi

_DICTIONARY = "mmcif_ma.dic", "1.4.6"


def modelcif(pdb: str, name: str, chains: tuple[str, ...], is_alphafold: bool) -> str:
    """The PDB file's B-factors are the confidence. Its residue numbers are kept as the author's."""
    structure = _with_entities(gemmi.read_pdb_string(pdb), chains)
    structure.name = name
    groups = gemmi.MmcifOutputGroups(False, block_name=True, entry=True, entity=True, struct_asym=True, atoms=True)
    groups.atom_type = groups.group_pdb = groups.auth_all = True
    document = structure.make_mmcif_document(groups)
    block = document.sole_block()
    _add(block, "audit_conform", "dict_name dict_version", [_DICTIONARY])
    _add(block, "exptl", "entry_id method", [(name, "THEORETICAL MODEL")])
    _add_sequences(block, structure, chains)
    _add_origin(block, structure, name, "AlphaFold2" if is_alphafold else "draft")
    _add_confidence(block, structure, *(("pLDDT", "pLDDT") if is_alphafold else ("draft confidence", "other")))
    # Readers that take the file line by line expect the atoms last.
    block.move_item(block.get_index("_atom_site.id"), -1)
    return document.as_string()


def _with_entities(structure: gemmi.Structure, chains: tuple[str, ...]) -> gemmi.Structure:
    structure.entities.clear()
    entities = {sequence: gemmi.Entity(str(number)) for number, sequence in enumerate(dict.fromkeys(chains), start=1)}
    for chain, sequence in zip(structure[0], chains, strict=True):
        entities[sequence].subchains += [chain.name]
        for number, residue in enumerate(chain, start=1):
            residue.subchain, residue.label_seq = chain.name, number
    for sequence, entity in entities.items():
        entity.entity_type, entity.polymer_type = gemmi.EntityType.Polymer, gemmi.PolymerType.PeptideL
        entity.full_sequence = gemmi.expand_one_letter_sequence(sequence, gemmi.ResidueKind.AA)
        structure.entities.append(entity)
    return structure


def _add(block: gemmi.cif.Block, category: str, tags: str, rows: Iterable[Sequence[object]]) -> None:
    loop = block.init_mmcif_loop(f"_{category}.", tags.split())
    for row in rows:
        loop.add_row([gemmi.cif.quote(str(value)) for value in row])


def _add_sequences(block: gemmi.cif.Block, structure: gemmi.Structure, chains: tuple[str, ...]) -> None:
    entities = list(zip(structure.entities, dict.fromkeys(chains), strict=True))
    # AlphaFold's parser takes a chain for a protein only if the type of one of its residues says "peptide".
    names = sorted({name for entity, _ in entities for name in entity.full_sequence})
    types = [(name, "peptide linking" if name == "GLY" else "L-peptide linking") for name in names]
    _add(block, "chem_comp", "id type", types)
    polymers = [
        (entity.name, "polypeptide(L)", letters.replace("X", "(UNK)"), letters, ",".join(entity.subchains))
        for entity, letters in entities
    ]
    tags = "entity_id type pdbx_seq_one_letter_code pdbx_seq_one_letter_code_can pdbx_strand_id"
    _add(block, "entity_poly", tags, polymers)
    residues = [
        (entity.name, number, name, "n")
        for entity, _ in entities
        for number, name in enumerate(entity.full_sequence, start=1)
    ]
    _add(block, "entity_poly_seq", "entity_id num mon_id hetero", residues)
    owners = {chain: entity.name for entity, _ in entities for chain in entity.subchains}
    scheme = [
        (chain.name, owners[chain.name], residue.label_seq, *[residue.name] * 2, *[residue.seqid.num] * 2, chain.name)
        for chain in structure[0]
        for residue in chain
    ]
    tags = "asym_id entity_id seq_id mon_id pdb_mon_id pdb_seq_num auth_seq_num pdb_strand_id"
    _add(block, "pdbx_poly_seq_scheme", tags, scheme)
    block.find_mmcif_category("_pdbx_poly_seq_scheme.").loop.add_columns(["_pdbx_poly_seq_scheme.pdb_ins_code"], ".")


def _add_origin(block: gemmi.cif.Block, structure: gemmi.Structure, name: str, model: str) -> None:
    programs = [(1, "hybrid", "model building", "package"), (2, model, "model building", "package")]
    _add(block, "software", "pdbx_ordinal name classification type", programs)
    _add(block, "ma_software_group", "ordinal_id group_id software_id", [(1, 1, 1), (2, 1, 2)])
    _add(block, "ma_data", "id name content_type", [(1, name, "model coordinates"), (2, "query", "target")])
    _add(block, "ma_protocol_step", "ordinal_id protocol_id step_id method_type", [(1, 1, 1, "modeling")])
    entities = structure.entities
    _add(block, "ma_target_entity", "entity_id data_id", [(entity.name, 2) for entity in entities])
    copies = [(chain, entity.name) for entity in entities for chain in entity.subchains]
    _add(block, "ma_target_entity_instance", "asym_id entity_id", copies)
    tags = "ordinal_id model_id model_group_id model_name data_id model_type"
    _add(block, "ma_model_list", tags, [(1, 1, 1, name, 1, "Ab initio model")])


def _add_confidence(block: gemmi.cif.Block, structure: gemmi.Structure, name: str, kind: str) -> None:
    metrics = [(1, name, kind, "global", 1), (2, name, kind, "local", 1)]
    _add(block, "ma_qa_metric", "id name type mode software_group_id", metrics)
    residues = [(chain.name, residue) for chain in structure[0] for residue in chain]
    mean = statistics.fmean(residue[0].b_iso for _, residue in residues)
    _add(block, "ma_qa_metric_global", "ordinal_id model_id metric_id metric_value", [(1, 1, 1, f"{mean:.2f}")])
    local = [
        (number, 1, chain, residue.label_seq, residue.name, 2, f"{residue[0].b_iso:.2f}")
        for number, (chain, residue) in enumerate(residues, start=1)
    ]
    tags = "ordinal_id model_id label_asym_id label_seq_id label_comp_id metric_id metric_value"
    _add(block, "ma_qa_metric_local", tags, local)
