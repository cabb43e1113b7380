import zipfile

import support

from fibinet.project import Project


def test_wheel_holds_only_fibinet_and_runs_outside_the_checkout(tmp_path):
    working_directory, site_directory = Project(tmp_path), tmp_path / "site"
    build_command = ["python", "-m", "build", "--no-isolation", "--outdir", tmp_path]
    support.run_command(working_directory, *build_command, support.CHECKOUT)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name.split("/")[0].split("-")[0] for name in wheel.namelist()} == {"fibinet"}
        wheel.extractall(site_directory)

    env = {"PYTHONPATH": str(site_directory)}
    script = "import fibinet.model, fibinet.flows.nightly as flow; print(fibinet.model, flow)"
    module_paths = support.run_command(working_directory, "python", "-c", script, env=env).stdout
    assert module_paths.count(str(site_directory)) == 2

    support.run_command(working_directory, "fibinet", "init", "project", "--models", "lr", env=env)
    project = Project(tmp_path / "project")
    project = support.set_param(project, "logs.simulate", dict(support.SMALL_DEMO))
    support.run_command(project, "dvc", "repro", env=env)
    assert support.get_champion_version(project).startswith("lr-")
