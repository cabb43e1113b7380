"""The leaderboard, the blend, confidence intervals and feature importance."""

import numpy as np
import pytest
import support

from fibinet import metrics
from fibinet.dataset.encoded_dataset import EncodedDataset
from fibinet.evaluation import importance
from fibinet.evaluation.ensemble import select_blend_weights
from fibinet.evaluation.leaderboard import read_leaderboard
from fibinet.evaluation.statistics import bootstrap_differences, estimate_clustered_mean


def test_winner_has_the_lowest_validation_loss(finished):
    leaderboard = read_leaderboard(finished)
    lr, fm = leaderboard.models["lr"], leaderboard.models["fm"]

    assert leaderboard.winner == "fm"
    assert fm.validation_log_loss < lr.validation_log_loss
    assert lr.test_rows == fm.test_rows == 3000
    assert lr.auc < fm.auc < leaderboard.best_possible["auc"]
    lower_bound, upper_bound = lr.minus_winner["log_loss"]
    assert 0 < lower_bound < lr.log_loss - fm.log_loss < upper_bound


def test_model_trained_with_other_settings_is_not_ranked(project):
    project = support.run_stages(support.set_param(project, "models.fm.dim", 3), "compare")

    leaderboard = read_leaderboard(project)
    assert (list(leaderboard.models), list(leaderboard.failed)) == (["lr"], ["fm"])


def test_report_plots_pairs_only_for_a_model_with_interactions(finished, project):
    support.run_stages(support.set_param(project, "models", {"lr": {}}), "compare")

    assert "Strongest pairs" in finished.model_report_path.read_text()
    assert "Strongest pairs" not in project.model_report_path.read_text()


def test_blend_has_at_most_three_members_and_omits_a_harmful_one():
    rng = np.random.default_rng(0)
    true_logits = rng.normal(size=20_000)
    labels = rng.random(len(true_logits)) < metrics.sigmoid(true_logits)
    logits = {name: true_logits + rng.normal(size=len(labels)) for name in "abcde"}

    weights = select_blend_weights(labels, logits | {"inverted": -3 * true_logits})

    assert (len(weights), sum(weights.values())) == (3, pytest.approx(1))
    assert "inverted" not in weights


def test_repeating_each_users_rows_does_not_narrow_the_interval():
    def estimate_difference(first, second, labels, users):
        return bootstrap_differences("a", {"a": first, "b": second}, labels, users)["b"]["log_loss"]

    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(2, 500))
    arrays = first, second, rng.random(500) < metrics.sigmoid(first), np.arange(500)
    expected = estimate_difference(*arrays)

    first, second, labels, users = (np.tile(array, 4) for array in arrays)

    assert estimate_difference(first, second, labels, users) == pytest.approx(expected)
    differences = metrics.compute_row_losses(labels, second) - metrics.compute_row_losses(
        labels, first
    )
    assert estimate_clustered_mean(differences, users) == pytest.approx(expected, rel=0.15)


def test_importance_finds_the_fields_and_the_pair_that_determine_the_score(finished):
    dataset = EncodedDataset(finished.dataset_directory)
    rows = dataset.load_rows("test")[np.arange(3000)]
    slots = importance.get_field_slots(dataset.encoder, finished.params.schema)

    def score_rows(rows):
        site, device, age = (rows.ids[:, slots[name][0]] for name in ("site", "device", "age"))
        return 2.0 * ((site + device) % 2) + age % 2

    rows.labels[:] = np.random.default_rng(0).random(3000) < metrics.sigmoid(score_rows(rows))

    loss_increases = importance.compute_permutation_importance(score_rows, rows, slots)
    assert set(list(loss_increases)[:3]) == {"site", "device", "age"}
    assert list(importance.compute_pair_interactions(score_rows, rows, slots)) == ["site × device"]
