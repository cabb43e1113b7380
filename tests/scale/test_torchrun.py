"""Two training processes against one, at the same total batch size."""

import pytest
import support

from fibinet.artifacts.training_run import TrainingRun

TORCHRUN = "torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1"
# Rounding can flip a ReLU, after which two runs drift apart. Few units make that unlikely.
SMALL_MLP = {"hidden": [8, 4]}
MODELS = {
    # Of 9,000 rows, batches of 333 leave 9, and batches of 8,999 leave fewer than the processes.
    "fibinetpp": SMALL_MLP | {"training": {"batch_size": 333}},
    "fibinet": SMALL_MLP | {"training": {"batch_size": 8999}},
    "wide-deep": SMALL_MLP | {"crosses": [["site", "device"]], "training": {"batch_size": 333}},
}


@pytest.mark.parametrize("name", MODELS)
def test_two_processes_match_one(project, name):
    project = support.set_param(support.set_param(project, "models", MODELS), "training.epochs", 2)
    support.run_command(project, "fibinet", "train", name)
    single_run = TrainingRun.open(project, name)
    expected_logits = single_run.load_logits("test")
    command = *TORCHRUN, f"--master-port={support.find_free_port()}", "-m", "fibinet", "train", name
    output = support.run_command(project, *command, env={"GLOO_SOCKET_IFNAME": "lo"}).output
    distributed_run = TrainingRun.open(project, name)
    assert output.count("validation AUC") == 1
    assert distributed_run.load_logits("test") == pytest.approx(expected_logits, abs=1e-3)
    for actual, expected in zip(distributed_run.stats.curve, single_run.stats.curve, strict=True):
        assert actual == pytest.approx(expected, abs=1e-5)
