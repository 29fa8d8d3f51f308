"""The manual against the product."""

import doctest
import re
import shlex

import numpy as np
import pandas as pd
import pytest
import sklearn.datasets
import yaml

import pipeline
from pipeline.config.compose import CONF_DIRECTORY, ConfigRequest
from pipeline.config.tree import MAPPING_PREFIXES, flatten_tree
from tests.support import REPOSITORY_ROOT, run_cli, run_cli_subprocess, use_stub_trainer

PAGE_PATHS = [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").glob("*.md"))]
# These pages have most of the commands. A new process for each shows that it imports all that it needs.
SUBPROCESS_PAGES = ("comparing.md", "predicting.md")
# These pages' commands train a kind of network, where the others' only need some trial to exist.
TENSORFLOW_PAGES = ("README.md", "images.md", "reference.md", "your-data.md")


def find_code_blocks(page_path, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page_path.read_text())


def compose_flat_config(override):
    return flatten_tree(ConfigRequest.from_overrides([override]).compose_config().model_dump())


def test_every_key_is_documented_with_its_default():
    page = (REPOSITORY_ROOT / "docs/configuration.md").read_text()
    documented_defaults = dict(re.findall(r"(?m)^\| `(seed|\w+\.\w+)` \| `?(.*?)`? \|", page))
    defaults = compose_flat_config("data=npz") | {"data.name": "digits"}
    for path in sorted(CONF_DIRECTORY.glob("[dol]*/*.yaml"), reverse=True):
        defaults = compose_flat_config(f"{path.parent.name}={path.stem}") | defaults
    defaults = {key: value for key, value in defaults.items() if not key.startswith(MAPPING_PREFIXES)}
    assert documented_defaults.pop("sweep.space")
    assert documented_defaults.keys() == defaults.keys()
    for key, text in documented_defaults.items():
        assert defaults[key] == (float(text) if isinstance(defaults[key], float) else yaml.safe_load(text)), key


@pytest.mark.parametrize("page_path", PAGE_PATHS, ids=lambda path: path.name)
def test_link_targets_and_anchors_exist(page_path):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page_path.read_text()):
        target_path = page_path.parent / target if target else page_path
        assert target_path.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target_path.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_files_named_in_the_architecture_page_exist():
    for name in re.findall(r"`([\w/]+(?:/|\.py|\.jinja))`", (REPOSITORY_ROOT / "docs/architecture.md").read_text()):
        assert (REPOSITORY_ROOT / name).exists() or (REPOSITORY_ROOT / "pipeline" / name).exists(), name


def write_sales_table(path):
    generator = np.random.default_rng(0)
    columns = {"age": generator.integers(18, 80, 120), "region": generator.choice(["north", "south", "west"], 120)}
    churned = np.where(columns["age"] + generator.normal(0, 15, 120) > 50, "yes", "no")
    pd.DataFrame(columns | {"spend": generator.gamma(2, 50, 120).round(2), "churned": churned}).to_csv(
        path, index=False
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "page_path", [path for path in PAGE_PATHS if find_code_blocks(path, "sh")], ids=lambda path: path.name
)
def test_documented_commands_run_at_small_size(page_path, tmp_path):
    write_sales_table(tmp_path / "sales.csv")
    for source in find_code_blocks(page_path, "python"):
        module_path = tmp_path / re.match(r"# (\S+\.py)\n", source)[1]
        module_path.parent.mkdir()
        module_path.write_text(source)
    run_command = run_cli_subprocess if page_path.name in SUBPROCESS_PAGES else run_cli
    with use_stub_trainer(page_path.name not in TENSORFLOW_PAGES):
        for line in "".join(find_code_blocks(page_path, "sh")).splitlines():
            program, command, *arguments = shlex.split(line, comments=True)
            assert program in ("make", "densesweep")
            if command in ("ui", "test"):  # the other tests cover these
                continue
            arguments += ["sweep.trials=2", "data.folds=1"] * (command == "sweep")
            arguments += ["launcher=inline"] * (program != "make" and command in ("sweep", "train", "rerun", "confirm"))
            assert run_command(command, *arguments, cwd=tmp_path).stdout


@pytest.mark.slow
def test_every_public_function_has_an_example_that_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner, namespace = doctest.DocTestRunner(), {"pipeline": pipeline, "numpy": np, "sklearn": sklearn}
    for name in dict.fromkeys(["sweep", *sorted(pipeline.__all__, key=str.swapcase)]):
        docstring = getattr(pipeline, name).__doc__
        required_sections = ("Args:", "Returns:", "Raises:", ">>>") if name.islower() else (">>>",)
        assert all(section in docstring for section in required_sections), name
        assert not runner.run(doctest.DocTestParser().get_doctest(docstring, namespace, name, None, 0)).failed
