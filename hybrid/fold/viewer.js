"use strict";
// Gives py2Dmol one structure at a time: one that the page holds, or a PDB file that the reader opens.
{
  const box = document.querySelector(".viewer");
  const choice = box.querySelector("select");
  window.py2dmol_configs = {
    fold: {
      viewer_id: "fold",
      display: { size: [640, 440], controls: true },
      color: { mode: "deepmind" },
      // It would join a chain's ends wherever they lie close.
      rendering: { detect_cyclic: false },
    },
  };
  initializePy2DmolViewer(box, "fold");
  const { renderer } = window.py2dmol_viewers.fold;

  const draw = (name, coords, plddts, chains) => {
    renderer.clearAllObjects();
    renderer.addObject(name);
    renderer.addFrame({ coords, plddts, chains, position_types: coords.map(() => "P") }, name);
    renderer.setFrame(0);
  };

  const drawChosen = () => {
    const { residues, chains } = choice.selectedOptions[0].dataset;
    const numbers = new Int16Array(Uint8Array.from(atob(residues), (byte) => byte.charCodeAt(0)).buffer);
    const rows = Array.from({ length: numbers.length / 4 }, (_, index) => [...numbers.subarray(4 * index, 4 * index + 4)]);
    draw(
      choice.value,
      rows.map((row) => row.slice(0, 3).map((tenths) => tenths / 10)),
      rows.map((row) => row[3]),
      chains.split(" ").flatMap((length, index) => Array(Number(length)).fill(String.fromCharCode(65 + index))),
    );
  };

  choice.addEventListener("change", drawChosen);
  document.addEventListener("click", ({ target }) => {
    const name = target.closest("[data-view]")?.dataset.view;
    if (name === undefined) return;
    choice.value = name;
    drawChosen();
    box.scrollIntoView({ block: "nearest" });
  });
  box.querySelector("[type=file]").addEventListener("change", async ({ target }) => {
    const [file] = target.files;
    if (!file) return;
    const atoms = (await file.text()).split("\n").filter((line) => /^ATOM.{8} CA /.test(line));
    target.setCustomValidity(atoms.length ? "" : `${file.name} has no CA atom in the PDB format`);
    if (!target.reportValidity()) return;
    choice.selectedIndex = -1;
    draw(
      file.name,
      atoms.map((line) => [30, 38, 46].map((column) => Number(line.slice(column, column + 8)))),
      atoms.map((line) => Number(line.slice(60, 66))),
      atoms.map((line) => line[21]),
    );
  });
  drawChosen();
}
