import support

from fibinet.artifacts.training_run import TrainingRun

KILL_AT_THIRD_CHECKPOINT = """
import os, signal
from fibinet.cli import main
from fibinet.model.training.checkpoints import Checkpoint

save_if_due = Checkpoint.save_if_due

def save_and_kill(self, groups, metadata):
    self.interval_seconds = 0
    save_if_due(self, groups, metadata)
    if len(metadata["curve"]) == 3:
        os.kill(os.getpid(), signal.SIGKILL)

Checkpoint.save_if_due = save_and_kill
main()
"""


def test_killed_process_resumes_to_the_same_bundle(project):
    support.run_command(project, "fibinet", "train", "fm")
    expected_version = TrainingRun.open(project, "fm").bundle.version
    support.run_command(project, "python", "-c", KILL_AT_THIRD_CHECKPOINT, "train", "fm", ok=False)
    output = support.run_command(project, "fibinet", "train", "fm").output
    assert "checkpoint" in output
    assert TrainingRun.open(project, "fm").bundle.version == expected_version
