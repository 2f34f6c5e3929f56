"""A pipeline with flags, a table of results and a section of the report, as fold, rl and sat have."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from hybrid.pipelines import Command, Pipeline, Positional, RunConfig, open_run
from hybrid.runs.report import Subject, facts, table, tag


@dataclass(frozen=True, kw_only=True)
class Config(RunConfig):
    files: Positional[tuple[Path, ...]]
    """Text files."""
    shortest: int = 1
    """Leave out shorter words."""


@dataclass
class Count:
    shortest: int

    def __call__(self, files: list[Path]) -> list[Counter[str]]:
        return [Counter(re.findall(rf"\w{{{self.shortest},}}", file.read_text().lower())) for file in files]


def section(subject: Subject) -> str:
    rows = [(row["word"], row["count"]) for row in subject.rows("words.csv")]
    return tag("div", facts({"Distinct words": len(rows)}), table(("Word", "Count"), rows[:20]))


def run(config: Config) -> int:
    pipeline = Pipeline("wordcount").stage(Count(config.shortest), replicas="auto")
    pipeline.describe(unit="files", section=section)
    with open_run(config) as session:
        folder = session.folder("wordcount", inputs=config.files)
        result = pipeline.run(config.files, config, out=folder)
        if config.dry_run:
            return 0
        ranked = sum(result.results, Counter()).most_common()
        folder.write("words.csv", "word,count\n" + "".join(f"{word},{count}\n" for word, count in ranked))
    for word, count in ranked[:10]:
        print(count, word)
    return 1 if result.failures else 0


COMMAND = Command(config=Config, run=run, description="Count the words in text files.", section=section)
