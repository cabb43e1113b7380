"""`fibinet export`: a bundle as one ONNX graph, with the encoder's tables beside it."""

import logging
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from fibinet.artifacts.bundle import Bundle
from fibinet.artifacts.scorer import load_member
from fibinet.errors import FibinetError
from fibinet.filesystem import replace_atomically, write_files
from fibinet.model.fields import Batch
from fibinet.project import Project

logger = logging.getLogger(__name__)


class _BundleGraph(nn.Module):
    """Maps ids and weights, each (rows, slots), to the bundle's click probabilities, (rows,)."""

    def __init__(self, bundle: Bundle, root: Path) -> None:
        super().__init__()
        self.member_weights = [member.weight for member in bundle.manifest.members]
        self.models = nn.ModuleList(load_member(bundle, m, root) for m in bundle.manifest.members)

    def forward(self, ids: Tensor, weights: Tensor) -> Tensor:
        members = zip(self.member_weights, self.models, strict=True)
        logits = [weight * model(Batch(ids, weights)) for weight, model in members]
        return torch.stack(logits).sum(0).sigmoid()


def export_onnx(project: Project, bundle: Bundle, output_directory: Path) -> None:
    """Write `model.onnx` and the encoder's files to a new or empty `output_directory`."""
    if output_directory.exists() and (
        output_directory.is_file() or any(output_directory.iterdir())
    ):
        raise FibinetError(f"{output_directory} is not an empty directory. Choose a new path.")
    graph = _BundleGraph(bundle, project.root).eval()
    shape = 2, bundle.encoder.width
    example_inputs = torch.zeros(shape, dtype=torch.int32), torch.ones(shape)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        try:
            program = torch.onnx.export(
                graph,
                example_inputs,
                input_names=["ids", "weights"],
                output_names=["probability"],
                dynamic_shapes=[{0: "rows"}, {0: "rows"}],
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).splitlines()[0]
            raise FibinetError(f"{bundle.version} cannot be exported: {cause}") from error
    assert program
    with replace_atomically(output_directory.resolve()) as temp_directory:
        files = {
            name: data for name, data in bundle.files.items() if not name.endswith(".safetensors")
        }
        write_files(temp_directory, files)
        program.save(temp_directory / "model.onnx")
    logger.info("Exported %s to %s.", bundle.version, output_directory)
