from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pytest

from hybrid import UsageError
from hybrid.cli.flags import parse
from hybrid.runs.config import Positional, RunConfig, build_config
from hybrid.runs.config_file import config_text


@dataclass(frozen=True, kw_only=True)
class Config(RunConfig):
    files: Positional[tuple[Path, ...]]
    db: tuple[Path, ...] = ()
    lanes: tuple[Literal["a", "b"], ...] = ("a",)
    max_steps: int = 5
    """At most 100% of this."""
    rate: float | None = None
    label: str = ""
    shuffle: bool = True


def flags(*argv):
    return parse(Config, [str(one) for one in argv], prog="test")


EXPECTED = Config(
    files=(Path("x"), Path("y")),
    db=(Path("a,b"),),
    lanes=("b", "a"),
    max_steps=10**6,
    rate=1e-3,
    label="no",
    shuffle=False,
)
YAML = "files: [x, y]\ndb: a,b\nlanes: B, a\nmax-steps:\xa01_000_000\nrate: 1e-3\nlabel: no\nshuffle: no  # é\n"


def test_flags_keywords_and_the_saved_copy_give_the_same_config(tmp_path):
    typed = "x --db a,b y --lanes b,a --max-steps 1e6 --rate 0.001 --label no --no-shuffle"
    assert flags(*typed.split()) == EXPECTED
    keywords = {"files": ["x", "y"], "db": "a,b", "lanes": "b,a", "max_steps": 1e6, "rate": 1e-3}
    assert build_config(Config, keywords | {"label": "no", "shuffle": False}) == EXPECTED
    (tmp_path / "saved.yaml").write_text(config_text(EXPECTED))
    assert flags("--config", tmp_path / "saved.yaml") == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\t\n"])
def test_a_config_file_is_read_however_it_was_saved(encoding, newline, tmp_path):
    (tmp_path / "c.yaml").write_bytes(YAML.replace("\n", newline).encode(encoding))
    assert flags("--config", tmp_path / "c.yaml") == EXPECTED


def test_flags_override_the_file(tmp_path):
    (tmp_path / "c.yaml").write_text(YAML)
    config = flags("--lanes", "a", "--shuffle", "--config", tmp_path / "c.yaml", "--", "-z")
    assert (config.files, config.lanes, config.shuffle, config.rate) == ((Path("-z"),), ("a",), True, 1e-3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rate: 1\nmax_step: 2", 'line 2: there is no setting "max_step"; did you mean "max_steps"'),
        ("max_steps: 1.5", "line 1: max_steps: '1.5' is not a whole number"),
        ("rate: 0,5", "line 1: rate: '0,5' is not a number"),
        ("rate: 1\nrate: 2", 'line 2: "rate" is set twice'),
        ("rate:\n  a: 1", "line 1: a setting takes one value"),
        ("- a", "line 1: expected lines"),
        ("a: [1\nb: 2", "line 2: not valid YAML"),
        ("max_steps:", "line 1: max_steps: has no value; give a whole number"),
    ],
)
def test_a_bad_config_file_is_refused_by_line(text, message, tmp_path):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(UsageError, match=f"c.yaml, {message}"):
        flags("x", "--config", tmp_path / "c.yaml")


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("", "FILES is required"),
        ("x --lanes c", "--lanes: 'c' is not one of a, b"),
        ("x --cpus 0", "--cpus 0: must be at least 1"),
        ("x --rate nan", "not a number"),
        ("x --nope", "unrecognized arguments: --nope"),
        ("x --config missing.yaml", "missing.yaml: No such file"),
        ("x --address auto --executor inline", "--address needs Ray"),
    ],
)
def test_a_bad_flag_is_named(argv, message):
    with pytest.raises(UsageError, match=message):
        flags(*argv.split())


def test_help_shows_each_fields_docstring_and_default(capsys):
    with pytest.raises(SystemExit):
        flags("--help")
    assert "At most 100% of this. (default: 5)" in capsys.readouterr().out


@dataclass(frozen=True, kw_only=True)
class Sizes(RunConfig):
    steps: int = 1
    hidden: tuple[int, ...] = ()
    names: tuple[str, ...] = ()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("steps: 500.000", "may mark thousands"),
        ("steps: 1.500.000", "may mark thousands"),
        ("hidden: [1,024]", "write thousands with no comma"),
        ("hidden: 2,048,512", "write thousands with no comma"),
        (f"names: [&a {'x' * 50_000}, {'*a, ' * 12_000}]", "aliases written out"),
        (f"steps: {'x' * 50_000}", "is not a whole number"),
    ],
    ids=lambda value: value[:20],
)
def test_a_value_that_may_mean_something_else_is_refused_in_few_words(text, cause, tmp_path):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(UsageError, match=f"line 1.*{cause}") as raised:
        parse(Sizes, ["--config", str(tmp_path / "c.yaml")], prog="test")
    assert len(str(raised.value)) < 400


def test_numbers_that_mean_one_thing_are_read():
    config = parse(Sizes, ["--steps", "500.0", "--hidden", "512,256"], prog="test")
    assert (config.steps, config.hidden) == (500, (512, 256))
