"""One training step: forward pass, loss, backward pass and update."""

import math
from itertools import chain

import torch
from torch import Tensor, nn

from fibinet.model import distributed
from fibinet.model.fields import Batch
from fibinet.model.hardware import Hardware
from fibinet.model.layers.table import Table
from fibinet.model.ops.backend import Backend
from fibinet.model.ops.training import AdamState, apply_adamw, backpropagate_loss
from fibinet.model.predictor import Predictor
from fibinet.model.rows import EncodedRows
from fibinet.model.settings import ARCHITECTURES, ArchitectureSpec, TrainingConfig
from fibinet.model.training import position_bias
from fibinet.model.training.cuda_graph import GraphedStep
from fibinet.model.training.id_dropout import IdDropout
from fibinet.model.training.sparse_adagrad import SparseAdagrad


class TrainStep:
    """AdamW for the dense weights and sparse Adagrad for the tables. It never waits for a GPU.

    Args:
        model: The model to train, already on the device. `close` detaches the step from it.
        training: The optimizers' settings.
        hardware: The device, precision and backend.
        rows: All training rows, which determine the id dropout and the weight of the L2 penalty.
    """

    def __init__(
        self,
        model: Predictor,
        training: TrainingConfig,
        hardware: Hardware,
        rows: EncodedRows,
    ) -> None:
        self.model, self.training, self.hardware = model, training, hardware
        self.epoch_rows = rows.count_sampled_rows(training.keep_negatives)
        default_l2 = ARCHITECTURES.get(model.kind, ArchitectureSpec).vector_l2
        vector_l2 = default_l2 if training.vector_l2 is None else training.vector_l2
        # Loss and penalty are both divided by the mean sample weight, which keeps their balance
        # that of repeated rows, and the gradients' scale that of unweighted rows.
        self.mean_weight = rows.compute_mean_weight(training.keep_negatives)
        self.l2 = vector_l2 / self.mean_weight, training.linear_l2 / self.mean_weight
        self.is_weighted = rows.sample_weights is not None
        self.id_dropout = None
        if training.id_dropout:
            self.id_dropout = IdDropout(model.fields, rows, training.id_dropout, hardware.device)

        is_sparse = training.table_updates == "rows"
        self.table_optimizers = [
            SparseAdagrad(t, training.table_learning_rate, self.l2, self.epoch_rows)
            for t in (model.list_tables() if is_sparse else [])
        ]
        """The optimizer of each of `model.list_tables()`; empty with `table_updates: dense`."""
        self._attach_updaters(self.table_optimizers)
        model.set_backend(hardware.backend)

        self.adam_states = {
            p: _create_adam_state(p)
            for p in (model.list_dense_parameters() if is_sparse else model.parameters())
        }
        matrices = {p for p in model.list_dense_parameters() if p.dim() > 1}
        self.parameter_groups: dict[tuple[float, float], list[nn.Parameter]] = {}
        """The parameters of `adam_states`, by learning rate and weight decay."""
        for parameter in self.adam_states:
            decay = training.weight_decay if parameter in matrices else 0.0
            self.parameter_groups.setdefault((training.learning_rate, decay), []).append(parameter)

        self.position_bias = None
        if (positions := rows.positions) is not None:
            self.position_bias = position_bias.PositionBias(int(positions.max()) + 1)
            biases = self.position_bias.to(hardware.device).biases
            self.adam_states[biases] = _create_adam_state(biases)
            self.parameter_groups.setdefault((position_bias.LEARNING_RATE, 0.0), []).append(biases)

        # A custom model may branch on its input, and distributed steps have varying shapes.
        is_static = model.kind in ARCHITECTURES and is_sparse and distributed.get_world_size() == 1
        self.graph = GraphedStep() if is_static and hardware.device.type == "cuda" else None

    def __call__(self, batch: Batch, targets: Tensor) -> Tensor:
        """Train on one batch and return its mean loss. See `EncodedRows.get_targets`."""
        batch, targets = self.hardware.move_batch(batch), self.hardware.move_tensor(targets)
        if self.graph:
            loss = self.graph(self._train_batch, batch, targets)
        else:
            loss = self._train_batch(batch, targets)
        return loss * self.mean_weight / targets[:, 1].mean() if self.is_weighted else loss

    def apply_pending_decay(self) -> None:
        """Bring the tables up to date. Call this before reading the weights."""
        for optimizer in self.table_optimizers:
            optimizer.apply_pending_decay()

    def close(self) -> None:
        """Release the CUDA graph, and restore the model's own lookups and the TORCH backend."""
        self.graph = None
        self._attach_updaters([])
        self.model.set_backend(Backend.TORCH)

    def get_state(self) -> dict[str, Tensor]:
        """Return the optimizers' tensors, which a checkpoint saves and restores in place."""
        states = [
            *self.adam_states.values(),
            *(optimizer.state for optimizer in self.table_optimizers),
        ]
        if self.position_bias:
            states.append((self.position_bias.biases.detach(),))
        return {str(index): tensor for index, tensor in enumerate(chain(*states))}

    def _attach_updaters(self, optimizers: list[SparseAdagrad]) -> None:
        updaters = {optimizer.weight: optimizer.updater for optimizer in optimizers}
        for module in self.model.modules():
            if isinstance(module, Table):
                module.updater = updaters.get(module.weight)

    def _train_batch(self, batch: Batch, targets: Tensor) -> Tensor:
        if self.id_dropout:
            batch = batch._replace(ids=self.id_dropout(batch.ids))
        if self.position_bias:
            targets = self.position_bias.drop_positions(targets)
        batch_size = total_rows = len(targets)
        if distributed.get_world_size() > 1:
            batch, targets, total_rows = self._select_shard(batch, targets)
        labels = targets if targets.dim() == 1 else targets[:, 0]
        sample_weights = targets[:, 1] / self.mean_weight if self.is_weighted else None
        with self.hardware.autocast():
            logits = self.model(batch)
        if self.position_bias:
            logits = self.position_bias(logits, targets[:, -1])
        if self.training.keep_negatives < 1:  # The model learns the odds of the unsampled data.
            logits = logits - math.log(self.training.keep_negatives)
        loss = backpropagate_loss(logits, labels, total_rows, sample_weights)
        if not self.table_optimizers:
            self._backpropagate_penalty()
        distributed.all_reduce_sum(
            [loss, *(p.grad for p in self.adam_states if p.grad is not None)]
        )
        for optimizer in self.table_optimizers:
            optimizer.step(batch_size)
        self._update_dense_parameters()
        return loss

    def _select_shard(self, batch: Batch, targets: Tensor) -> tuple[Batch, Tensor, int]:
        """Return this process's rows, and the row count of all processes together.

        If there are fewer rows than processes, each process takes all of them.
        """
        world_size = distributed.get_world_size()
        is_replicated = len(targets) < world_size
        shard = distributed.Shard(len(targets) * world_size if is_replicated else len(targets))
        for optimizer in self.table_optimizers:
            optimizer.updater.shard = shard
        indices = slice(None) if is_replicated else shard.indices
        weights = None if batch.weights is None else batch.weights[indices]
        return Batch(batch.ids[indices], weights), targets[indices], shard.row_count

    def _backpropagate_penalty(self) -> None:
        """Add the gradient of the tables' L2 penalty, which no sparse optimizer applies."""
        for table in self.model.list_tables():
            if table.weight.requires_grad:
                vectors, linear = table.weight[:, : table.size], table.weight[:, table.size :]
                penalty = self.l2[0] * vectors.square().sum() + self.l2[1] * linear.square().sum()
                (penalty / (2 * self.epoch_rows) / distributed.get_world_size()).backward()

    @torch.no_grad()
    def _update_dense_parameters(self) -> None:
        for (learning_rate, weight_decay), group in self.parameter_groups.items():
            if parameters := [p for p in group if p.grad is not None]:
                states = [self.adam_states[p] for p in parameters]
                apply_adamw(parameters, states, learning_rate, weight_decay)
            for parameter in parameters:
                parameter.grad = None


def _create_adam_state(parameter: Tensor) -> AdamState:
    mean, mean_square = torch.zeros_like(parameter), torch.zeros_like(parameter)
    return AdamState(mean, mean_square, parameter.new_zeros(()))
