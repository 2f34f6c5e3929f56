"""Each pipeline's report, in a real browser."""

import math
import random
import shutil
from dataclasses import asdict, fields
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

import hybrid
from hybrid.cli.main import main
from hybrid.fold import Row
from hybrid.tables import csv_text

pytestmark = pytest.mark.long

EXAMPLES = Path(__file__).parents[2] / "examples"
HOSTILE = '<script>document.title="run"</script><img src=x onerror=alert(1)> </table></template>&lt;'
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=chromium, args=[*FLAGS, "--host-resolver-rules=MAP * ~NOTFOUND"]
        )


@pytest.fixture
def visit(browser):
    """Opens a folder's report. Afterwards, the page must have said nothing and asked for nothing but itself."""
    page, complaints, requests = browser.new_page(), [], []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda what: complaints.append(str(what)))
    page.on("request", lambda request: requests.append(request.url))

    def open_report(folder):
        page.goto((folder / "report.html").as_uri())
        assert "could not be drawn" not in page.inner_text("main")
        return page

    yield open_report
    assert (complaints, [url for url in requests if not url.startswith("data:")]) == ([], [page.url])
    page.close()


def random_structure():
    rng, atom = random.Random(0), "ATOM  {0:5}  CA  ALA A{0:4}    {1:8.3f}{2:8.3f}{3:8.3f}  1.00{4:6.2f}\n"
    return "".join(atom.format(n, *(rng.uniform(0, 99) for _ in range(4))) for n in range(400))


def helix(residues):
    atom = "ATOM  {0:5}  CA  ALA A{0:4}    {1:8.3f}{2:8.3f}{3:8.3f}  1.00{4:6.2f}\n"
    turns = ((n, 2.3 * math.cos(1.745 * n), 2.3 * math.sin(1.745 * n), 1.5 * n, 45 + n) for n in range(residues))
    return "".join(atom.format(*turn) for turn in turns)


def column(page, heading):
    position = page.locator(".sortable th").all_inner_texts().index(heading) + 1
    return page.locator(f".sortable td:nth-child({position})").all_inner_texts()


@pytest.fixture
def fold_folder(tmp_path):
    (tmp_path / "in.fasta").write_text(f">good {HOSTILE}\nMQIFVKTLTGKTITLEVEPSDT\n>{HOSTILE}\nMQ7\n")
    database, cache = EXAMPLES / "fold/synthetic_database.fasta", tmp_path / "cache"
    settings = {"db": database, "alignment_cache": cache, "search_only": True, "executor": "inline"}
    return hybrid.fold.predict(tmp_path / "in.fasta", out=tmp_path / "out", **settings).folder


def test_a_fasta_header_that_holds_a_script_stays_text(fold_folder, visit):
    page = visit(fold_folder)
    assert column(page, "Header")[0] == HOSTILE
    assert "not an amino acid" in page.inner_text(".problem")
    assert (page.locator("script").count(), page.locator("img").count()) == (1, 0)
    assert page.title().startswith("fold")


def test_twenty_thousand_proteins_fit_in_ten_megabytes_and_can_be_sorted_and_filtered(fold_folder, visit):
    rng, header = random.Random(0), "Probable ATP-dependent <RNA> helicase OS=Homo sapiens OX=9606 GN=DDX5 PE=1 SV=1"
    rows = [
        Row(
            f"sp_Q{n:05}_PROT_HUMAN",
            header,
            30 + n,
            "ok",
            round(rng.uniform(9, 99), 1),
            0.5,
            homologs=n,
            structure="a.pdb",
        )
        for n in range(20_000)
    ]
    (fold_folder / "results.csv").write_text(csv_text([one.name for one in fields(Row)], map(asdict, rows)))
    (fold_folder / "a.pdb").write_text(random_structure())
    assert main(["report", str(fold_folder)]) == 0
    assert (fold_folder / "report.html").stat().st_size < 10_000_000
    page = visit(fold_folder)
    assert page.inner_text(".controls span") == "1–25 of 20,000"
    assert page.locator(".sortable .structure").count() == page.locator(".sortable .confidence").count() == 25
    assert list(map(float, column(page, "pLDDT"))) == sorted((row.confidence for row in rows), reverse=True)[:25]
    page.click("th button:text-is('Length')")
    assert column(page, "Length")[:2] == ["20029", "20028"]
    page.click("th button:text-is('Length')")
    page.click("[aria-label='Next page']")
    assert column(page, "Length")[0] == "55"
    page.fill(".controls input", "q12345_")
    assert column(page, "Query") == ["sp_Q12345_PROT_HUMAN"]


def test_a_screen_leads_with_its_ranking_and_map_and_shows_any_structure_in_3d(fold_folder, visit):
    scores = {("a", "a"): 0.1, ("a", HOSTILE): 0.8, (HOSTILE, HOSTILE): 0.0, ("a", "c"): None}
    rows = [
        Row(f"q{n}", "", 9, "ok", 90 - n, 0.5, structure=f"q{n}.pdb", bait=bait, candidate=candidate, ipsae=ipsae)
        if ipsae is not None
        else Row(f"q{n}", "", 9, "failed", bait=bait, candidate=candidate, error="too long")
        for n, ((bait, candidate), ipsae) in enumerate(scores.items())
    ]
    (fold_folder / "results.csv").write_text(csv_text([one.name for one in fields(Row)], map(asdict, rows)))
    for n in range(4):
        (fold_folder / f"q{n}.pdb").write_text(helix(20 + 10 * n))
    assert main(["report", str(fold_folder)]) == 0
    page = visit(fold_folder)
    assert column(page, "Query") == ["q1", "q0", "q2", "q3"]
    tops = [page.locator(part).bounding_box()["y"] for part in (".sortable", ".map", ".viewer")]
    assert tops == sorted(tops)
    titles = page.locator(".map tbody td").evaluate_all("cells => cells.map(cell => cell.title)")
    assert titles == ["q1: ipSAE 0.80", "q0: ipSAE 0.10", "q3: failed", "q2: ipSAE 0.00", "q1: ipSAE 0.80", ""]

    def shown(residues):
        page.wait_for_function(f"() => py2dmol_viewers.fold.renderer.coords.length === {residues}")
        return page.locator("#canvas").screenshot()

    pictures = [shown(30)]
    page.click(".map [data-view=q2]")
    pictures.append(shown(40))
    page.click(".sortable [data-view=q0]")
    pictures.append(shown(20))
    page.set_input_files("[type=file]", fold_folder / "q3.pdb")
    pictures.append(shown(50))
    assert len(set(pictures)) == 4


def test_a_killed_fold_run_shows_the_structures_that_it_had_written(fold_folder, visit):
    log = fold_folder / "events.jsonl"
    log.write_text(log.read_text().rpartition('"event":"end"')[0])
    (fold_folder / "results.csv").unlink()
    (fold_folder / "structures").mkdir()
    (fold_folder / "structures/early.pdb").write_text(random_structure())
    assert main(["report", str(fold_folder)]) == 0
    page = visit(fold_folder)
    assert (column(page, "Query"), page.locator(".cards .structure").count()) == (["early"], 1)


def test_sat_shows_each_lanes_progress_and_a_file_name_stays_text(tmp_path, visit):
    name = tmp_path / "<img src=x>.cnf"
    name.write_bytes((EXAMPLES / "random-3sat.cnf").read_bytes())
    result = hybrid.sat.solve(name, lanes="walk", out=tmp_path / "out")
    page = visit(tmp_path / "out")
    assert str(name) in page.inner_text("main")
    assert page.locator("tr", has_text="Local search").locator("td").all_inner_texts()[-2:] == ["0", "1"]
    assert "<img" not in result._repr_html_()


def test_rl_shows_its_learning_curves(tmp_path, visit):
    training = hybrid.rl.train("InvertedPendulum-v5", steps=4096, executor="inline", out=tmp_path)
    page = visit(tmp_path)
    assert f"{training.steps:,}" in page.locator(".facts").last.inner_text()
    dots = page.locator("figure", has_text="Value loss").locator("circle")
    assert dots.count() == len(training.metrics)
