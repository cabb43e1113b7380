import json
import re
import shutil

import pytest
import support

from fibinet.project import Project


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed.")
def test_the_tutorials_commands_give_the_results_that_it_describes(tmp_path):
    tutorial = (support.CHECKOUT / "docs" / "tutorial.md").read_text()
    script = "".join(re.findall(r"```sh\n(.*?)```", tutorial, re.DOTALL))
    script = script.replace("8000", str(support.find_free_port()))
    clone = Project(tmp_path / "clone")
    shutil.copytree(support.CHECKOUT / "examples", clone.root / "examples")

    with support.start_process(clone, "bash", "-ec", script) as process:
        assert process.wait(600) == 0
    output = process.log.read_text()

    assert "Promoted fibinetpp-" in output
    assert "Warning" not in output
    predicted = [float(value) for value in re.findall(r"^[23],(0\.\d+)$", output, re.MULTILINE)]
    served = json.loads(re.search(r'"probabilities": ?(\[.*?\])', output)[1])
    assert served == pytest.approx(predicted, abs=0.005)
    assert predicted[0] > predicted[1]
