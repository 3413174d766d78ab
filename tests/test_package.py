"""The package as it is exported, built and imported."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def python(code, *args, **options):
    done = subprocess.run([sys.executable, "-c", code, *map(str, args)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def modules(root):
    return {path.relative_to(root): path.read_text(encoding="utf-8") for path in (root / "sqlrl_lab").rglob("*.py")}


def test_the_package_matches_the_notebooks(tmp_path):
    shutil.copytree(ROOT / "nbs", tmp_path / "nbs", ignore=shutil.ignore_patterns("runs/*/*", ".ipynb_checkpoints"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    python("from nbdev.doclinks import nbdev_export; nbdev_export.__wrapped__()", cwd=tmp_path)
    fresh, committed = modules(tmp_path), modules(ROOT)
    stale = sorted(str(path) for path in {*fresh, *committed} if fresh.get(path) != committed.get(path))
    assert not stale, "Run `make export`, and delete any module that has no notebook."


def test_the_demo_runs_from_a_wheel(tmp_path):
    site, work = tmp_path / "site", tmp_path / "work"
    wheel = python("import sys, hatchling.build as b; print(b.build_wheel(sys.argv[1]))", tmp_path, cwd=ROOT)
    shutil.unpack_archive(tmp_path / wheel.strip(), site, "zip")
    work.mkdir()
    (work / "settings.ini").write_text("[sqlrl_lab]\nruns_dir = my runs\n")
    environment = {name: value for name, value in os.environ.items() if name != "SQLRL_LAB_RUNS_DIR"}
    code = "import sys, sqlrl_lab.cli as cli; print(cli.__file__); sys.exit(cli.main())"
    shown = python(code, "demo", "--size", "smoke", cwd=work, env={**environment, "PYTHONPATH": str(site)})
    assert shown.startswith(str(site)) and all(stage in shown for stage in ("base", "SFT", "GRPO", "95%"))
    written = dict(line.split(": ", 1) for line in shown.splitlines()[-2:])
    assert list(written) == ["Curve", "Report"]
    assert all((work / path).is_relative_to(work / "my runs") and (work / path).is_file() for path in written.values())


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import sqlrl_lab, sqlrl_lab.cli", ["torch", "pandas", "numpy", "sqlglot", "pydantic"]),
        (
            "import sqlrl_lab as lab; lab.score, lab.verify, lab.rewards, lab.rescore, lab.Endpoint, lab.compare",
            ["torch"],
        ),
    ],
)
def test_heavy_libraries_load_only_when_needed(code, absent):
    assert not set(absent) & set(python(f"{code}; import sys; print(*sys.modules)").split())
