import os
import subprocess
import sys
import zipfile

from hatchling.builders.wheel import WheelBuilder

from nextstop.specs import built_in
from tests.support import ROOT


def test_the_wheel_works_from_a_folder_with_packages_of_the_same_names(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site := tmp_path / "site")
    assert {path.stem for path in site.glob("zoo/specs/*.yaml")} == set(built_in())
    assert (site / "nextstop" / "reports" / "page.html").exists() and len(list(site.glob("*/py.typed"))) == 5
    assert "nextstop = cli:main" in next(site.glob("*.dist-info/entry_points.txt")).read_text()
    for name in ("datamodules", "sweeps"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text("raise ImportError")
    sweep = ["sweep", "--model", "transitions", "--trials", "2", "--workers", "2", "--out", "study"]
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    subprocess.run([sys.executable, site / "cli.py", *sweep], cwd=tmp_path, env=environment, check=True)
