"""A network with its calibration: the unit that is trained, saved and scored."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load, save
from torch import Tensor, nn

from fibinet.errors import FibinetError
from fibinet.model.architectures.fibinet import FiBiNET
from fibinet.model.fields import Batch, Field
from fibinet.model.hardware import Hardware, supports_bfloat16
from fibinet.model.layers.base import set_backend
from fibinet.model.layers.cin import CIN
from fibinet.model.layers.mlp import MLP
from fibinet.model.layers.table import Table
from fibinet.model.ops.backend import Backend
from fibinet.model.rows import EncodedRows
from fibinet.model.serialization import untie_tensors
from fibinet.model.settings import ARCHITECTURES

if TYPE_CHECKING:
    from fibinet.model.ops.inference.frozen_fm import FrozenFM

_SCORING_BATCH_SIZES = {"cpu": 1024, "cuda": 8192}


class Predictor(nn.Module):
    """Maps a `Batch` to calibrated logits, (B,).

    Args:
        kind: The name of a built-in architecture, or `module:Class` for a custom model.
        fields: The model's inputs.
        settings: The architecture's settings.
    """

    slope: Tensor
    shift: Tensor

    def __init__(self, kind: str, fields: Sequence[Field], settings: Any) -> None:
        super().__init__()
        self.fields, self.kind = list(fields), kind
        class_path = kind
        if kind in ARCHITECTURES:
            class_path = f"fibinet.model.architectures.{ARCHITECTURES[kind].class_path}"
        module_name, class_name = class_path.split(":")
        try:
            self.net: nn.Module = getattr(import_module(module_name), class_name)(fields, settings)
        except ValueError as error:
            raise FibinetError(f"{kind} cannot be built on these fields: {error}.") from error
        self.register_buffer("slope", torch.ones(()))
        self.register_buffer("shift", torch.zeros(()))
        self.backend = Backend.TORCH
        self.frozen: FrozenFM | None = None

    def forward(self, batch: Batch) -> Tensor:
        return torch.addcmul(self.shift, self.net(batch).float(), self.slope)

    def set_backend(self, backend: Backend) -> None:
        """Select the backend of all layers."""
        if backend is not self.backend:
            set_backend(self, backend)
            self.backend = backend

    def list_tables(self) -> list[Table]:
        """Return the embedding tables. Of several with a tied weight, return only the first."""
        tables: dict[Tensor, Table] = {}
        for module in self.modules():
            if isinstance(module, Table):
                tables.setdefault(module.weight, module)
        return list(tables.values())

    def list_dense_parameters(self) -> list[nn.Parameter]:
        """Return the parameters outside the embedding tables."""
        table_weights = {table.weight for table in self.list_tables()}
        return [parameter for parameter in self.parameters() if parameter not in table_weights]

    @torch.no_grad()
    def freeze(self, hardware: Hardware) -> "Predictor":
        """Prepare the model for inference on `hardware`. This rules out training and export."""
        use_onednn = hardware.device.type == "cpu" and torch.backends.mkldnn.is_available()
        # On a processor without bfloat16, only torch's own operators emulate it.
        if use_onednn and (not hardware.bfloat16 or supports_bfloat16(hardware.device)):
            for layer in (module for module in self.modules() if isinstance(module, MLP | CIN)):
                layer.freeze(torch.bfloat16 if hardware.bfloat16 else torch.float32)
        self.set_backend(hardware.backend)
        if hardware.backend is Backend.NUMBA:
            self._freeze_for_numba()
        return self.to(hardware.device).eval()

    def score(self, rows: EncodedRows, hardware: Hardware) -> NDArray[np.float32]:
        """Return the logit of each row."""
        if self.frozen:
            return self.frozen(rows)
        if self.training:
            self.eval()
        if hardware.backend is self.backend:
            return self._score_batches(rows, hardware)
        with self._use_backend(hardware.backend):
            return self._score_batches(rows, hardware)

    def to_safetensors(self) -> bytes:
        """Serialize the weights. A tied weight is stored under each of its names."""
        return save(untie_tensors({name: value.cpu() for name, value in self.state_dict().items()}))

    def load_safetensors(self, data: bytes) -> None:
        """Load the result of `to_safetensors`."""
        self.load_state_dict(load(data))

    @torch.inference_mode()
    def _score_batches(self, rows: EncodedRows, hardware: Hardware) -> NDArray[np.float32]:
        batch_size = _SCORING_BATCH_SIZES[hardware.device.type]
        with hardware.autocast():
            if 0 < len(rows) <= batch_size:
                return self.forward(hardware.move_batch(to_batch(rows))).numpy(force=True)
            logits = torch.empty(len(rows), device=hardware.device)
            for start in range(0, len(rows), batch_size):
                indices = slice(start, start + batch_size)
                logits[indices] = self.forward(hardware.move_batch(to_batch(rows[indices])))
        return logits.numpy(force=True)

    @contextmanager
    def _use_backend(self, backend: Backend) -> Iterator[None]:
        previous = self.backend
        self.set_backend(backend)
        try:
            yield
        finally:
            self.set_backend(previous)

    def _freeze_for_numba(self) -> None:
        if isinstance(self.net, FiBiNET):
            self.net.freeze_pairs()
        tables, dense = self.list_tables(), self.list_dense_parameters()
        # Compare the kind, since a custom subclass of LR or FM may compute something else.
        if self.kind in ("lr", "fm") and len(tables) == len(dense) == 1:
            from fibinet.model.ops.inference.frozen_fm import FrozenFM

            table, shift = tables[0], float(torch.addcmul(self.shift, dense[0], self.slope))
            self.frozen = FrozenFM(table.weight, table.layout, table.size, float(self.slope), shift)


def to_batch(rows: EncodedRows) -> Batch:
    """Copy `rows` to tensors, since torch does not accept the read-only memory of a mapped file."""
    weights = None if rows.weights is None else torch.from_numpy(np.array(rows.weights)).float()
    return Batch(torch.from_numpy(np.array(rows.ids)), weights)
