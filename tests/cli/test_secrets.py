import pytest

from hybrid.cli.main import main

KEY = "sk-correct-horse"
PIPELINE = """
from dataclasses import dataclass
from hybrid.pipelines import Failed, Pipeline, RunConfig, Secret

@dataclass(frozen=True, kw_only=True)
class Config(RunConfig):
    {field} = ""
    eos_token: str = "</s>"

class Ask:
    def __init__(self, key):
        self.key = key

    def setup(self, context):
        context.warn(f"using {{self.key}}")

    def __call__(self, batch):
        if 2 in batch:
            raise ValueError(f"401 for {{self.key}}")
        return [len(self.key) if x else Failed(f"no access with {{self.key}}") for x in batch]

def build(config: Config):
    return Pipeline("ask").stage(Ask(config.{name}), retries=0), range(3)
"""


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("api_key: str", KEY),
        ("hf_token: str | None", KEY),
        ("password: str", KEY),
        ("pin: Secret[str]", KEY),
        ("database: str", f"postgres://me:{KEY}@127.0.0.1/db"),
    ],
)
def test_a_secret_reaches_its_stage_and_no_file_and_a_resume_can_take_it_from_a_variable(
    field, value, tmp_path, capsys, monkeypatch
):
    name = field.partition(":")[0]
    (file := tmp_path / f"ask_{name}.py").write_text(PIPELINE.format(field=field, name=name))
    command = ["run", f"{file}:build", "--out", str(tmp_path / "out"), "--executor", "inline"]
    assert main([*command, f"--{name.replace('_', '-')}", value]) == 1
    assert capsys.readouterr().out == f"{len(value)}\n"
    files = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert {"config.yaml", "report.html", "events.jsonl"} < {path.name for path in files}
    assert [path.name for path in files if KEY.encode() in path.read_bytes()] == []
    assert "eos_token: </s>" in (tmp_path / "out/config.yaml").read_text()
    monkeypatch.setenv(f"HYBRID_{name.upper()}", value)
    main([*command[:2], "--config", str(tmp_path / "out/config.yaml")])
    assert capsys.readouterr().out == f"{len(value)}\n"
