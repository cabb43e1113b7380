"""Studies and tuning."""

import pytest
import support

from fibinet.cli.experiments import run_study_command, run_tune
from fibinet.dataset.encoded_dataset import EncodedDataset
from fibinet.errors import FibinetError
from fibinet.experiments import catalog, study
from fibinet.model.predictor import Predictor
from fibinet.project import Project


@pytest.mark.parametrize("name", catalog.STUDIES)
def test_variants_of_a_study_are_distinct_models(finished, name):
    variants, protocol = catalog.STUDIES[name].variants.values(), catalog.Protocol({}, {}, {})
    fields = EncodedDataset(finished.dataset_directory).encoder.fields

    configs = [study._create_variant_config(finished, protocol, changes) for changes in variants]

    assert len({str(config.to_dict()) for config in configs}) == len(variants)
    for config in configs:
        assert list(Predictor(config.kind, fields, config.settings).parameters())


def test_interrupted_study_resumes(project, monkeypatch, capsys):
    support.set_param(project, "models.fibinet", {"hidden": [32, 16]})
    support.set_param(project, "training.epochs", 1)
    fit_model, trained_names = study.fit_model, []

    def fit_and_interrupt_once(name, *arguments):
        trained_names.append(name)
        if len(trained_names) == 4:
            raise KeyboardInterrupt
        return fit_model(name, *arguments)

    monkeypatch.setattr(study, "fit_model", fit_and_interrupt_once)
    monkeypatch.chdir(project.root)
    with pytest.raises(KeyboardInterrupt):
        run_study_command("squeeze", 2)

    run_study_command("squeeze", 2)

    assert len(trained_names) == 7
    assert capsys.readouterr().out.count("±") >= 9
    variants = support.read_report(project, "studies/squeeze.json")["variants"]
    assert variants["squeeze max"]["auc"]["spread"] > 0
    assert "<svg" in (project.study_reports_directory / "squeeze.html").read_text()


def test_misspelt_study_gets_a_suggestion(finished):
    with pytest.raises(FibinetError, match='"squeeze"'):
        study.run_study(finished, "sqeeze", 1, None)


def test_protocol_splits_at_random_without_changing_the_projects_dataset(project):
    expected_metadata = EncodedDataset(project.dataset_directory).metadata

    study.run_study(support.set_param(project, "training.epochs", 1), "fibinetpp", 1, "criteo")

    assert "at random" in (project.study_reports_directory / "fibinetpp-criteo.html").read_text()
    assert EncodedDataset(project.dataset_directory).metadata == expected_metadata


def test_tuning_improves_poor_settings_without_the_test_rows(project, monkeypatch):
    support.set_param(project, "models.lr.training", {"table_learning_rate": 1e-5})
    for path in project.dataset_directory.glob("test.*"):
        path.unlink()
    monkeypatch.chdir(project.root)

    run_tune("lr", 4, write=True)

    assert Project(project.root).params.models["lr"].training.table_learning_rate > 1e-3
    assert project.params_path.read_text().startswith("#")
