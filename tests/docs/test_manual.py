"""Nothing in the manual escapes the tests, and what it names exists."""

import importlib
import re
from pathlib import Path

import pytest

import planned_fetch
from tests.docs.pages import FENCE, PAGES, ROOT, Block, blocks_of, commands_in, following

LOSS_SPIKE = "docs/guides/loss_spike.md"


def sources(*folders):
    return {path: path.read_text() for folder in folders for path in sorted((ROOT / folder).rglob("*.py"))}


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def is_there(folder, reference):
    name, _, anchor = reference.partition("#")
    return (folder / name).exists() and (not anchor or anchor in anchors_of(folder / name))


def is_run(block):
    is_command = block.language == "sh" and any(words[0] == "planned-fetch" for words in commands_in(block))
    return is_command or block.language in ("python", "console")


def test_every_page_with_code_has_a_test_that_follows_it():
    followed = {page for text in sources("tests").values() for page in re.findall(r'following\("(\S+)"', text)}
    assert {page for page in PAGES if any(map(is_run, blocks_of(page)))} - followed == {LOSS_SPIKE}


def test_the_loss_spike_guide_has_only_the_files_that_its_own_test_runs():
    """That test is tests/cli/test_guide.py."""
    blocks = [block for block in blocks_of(LOSS_SPIKE) if block.language != "console"]
    assert [block.file_name for block in blocks] == ["data.py", "train.py", "blame.py", "data.py"]


@pytest.mark.parametrize("page", PAGES)
def test_every_block_is_of_a_known_kind(page):
    assert {block.language for block in blocks_of(page)} <= {"python", "console", "sh", "text", "json"}
    assert not re.search(r"```|~~~|<pre|\n\n {4}", FENCE.sub("", (ROOT / page).read_text()))


@pytest.mark.parametrize(
    ("code", "line"), [("if False:\n    print()\n", 3), ("def never_called():\n    print()\n", 3), ("", 1)]
)
def test_a_line_that_is_not_run_fails_its_page(tmp_path, code, line):
    (path := tmp_path / "page.md").write_text(f"```python\n{code}```\n")
    with pytest.raises(AssertionError, match=rf"lines \[{line}\]"), following(path, tmp_path) as page:
        page.run() if code else None


def fault_in(words):
    """Of a command that would take too long to run here. Other tests run the examples."""
    program, *arguments = words
    if re.fullmatch(r"[A-Z_]+=.*", program):
        return fault_in(arguments)
    if program == "make":
        targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
        return [word for word in arguments if "=" not in word and word not in targets]
    if words[:2] == ["pip", "install"]:
        extras = re.findall(r"^([\w-]+) = \[", (ROOT / "pyproject.toml").read_text(), re.MULTILINE)
        return [extra for extra in re.findall(r"[\w-]+", arguments[1].partition("[")[2]) if extra not in extras]
    if program in ("python", "torchrun"):
        (script,) = [word for word in arguments if word.endswith(".py")]
        flags = [word.partition("=")[0] for word in arguments[arguments.index(script) :] if word.startswith("--")]
        source = (ROOT / script).read_text()
        return [flag for flag in flags if f'"{flag}"' not in source]
    return [] if program == "planned-fetch" or (ROOT / program).is_file() else [program]


def test_shell_commands_name_real_targets_extras_scripts_and_flags():
    blocks = [block for page in PAGES for block in blocks_of(page) if block.language == "sh"]
    assert [fault for block in blocks for words in commands_in(block) for fault in fault_in(words)] == []
    wrong = Block("sh", 'make dmeo && pip install ".[paimno]"\npython examples/demo.py --fast\nsudo', 1)
    assert list(map(fault_in, commands_in(wrong))) == [["dmeo"], ["paimno"], ["--fast"], ["sudo"]]


def test_every_page_and_anchor_that_the_code_cites_exists():
    texts = [*sources("planned_fetch", "examples", "tests").values(), (ROOT / "Makefile").read_text()]
    cited = {reference for text in texts for reference in re.findall(r"\bdocs/[\w/-]+\.md(?:#[\w-]+)?", text)}
    assert "docs/reference/loader.md" in cited
    assert [reference for reference in cited if not is_there(ROOT, reference)] == []


@pytest.mark.parametrize("page", PAGES)
def test_every_link_and_file_that_a_page_names_exists(page):
    path = ROOT / page
    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", FENCE.sub("", path.read_text()))
    assert [link for link in links if not is_there(path.parent, re.sub("^#", f"{path.name}#", link))] == []
    files = re.findall(r"\b(?:examples|tests|planned_fetch)/[\w/]+\.py", path.read_text())
    assert [file for file in files if not (ROOT / file).exists()] == []


def test_the_api_page_has_every_public_name():
    public = {f"planned_fetch.{name}" for name in planned_fetch.__all__}
    public |= {f"planned_fetch.testing.{name}" for name in importlib.import_module("planned_fetch.testing").__all__}
    # From their text, since no environment has all the trainers.
    for path, text in sources("planned_fetch/integrations").items():
        for names in re.findall(r"^__all__ = \[(.*?)\]", text, re.MULTILINE | re.DOTALL):
            public |= {f"planned_fetch.integrations.{path.stem}.{name}" for name in re.findall(r"\w+", names)}
    assert set(re.findall(r"^::: (\S+)", (ROOT / "docs/reference/api.md").read_text(), re.MULTILINE)) == public


@pytest.mark.parametrize("script", sorted(path.name for path in ROOT.glob("examples/*.py")))
def test_every_example_is_run_as_a_script(script):
    """By a test, or by another example that imports it to find its file."""
    tests = [text for path, text in sources("tests").items() if path != Path(__file__)]
    demo = (ROOT / "examples/demo.py").read_text()
    assert any(f'"{script}"' in text for text in tests) or f"{Path(script).stem}.__file__" in demo
