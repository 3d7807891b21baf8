"""The LightningModule and DataModule of an offline fit. Importing this module loads Lightning."""

import math
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, cast

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler

from rnn_track.errors import DivergenceError, InputError
from rnn_track.networks import Model
from rnn_track.training.checkpoints import find_description_mismatch
from rnn_track.training.parametrizations import RelativeParametrization
from rnn_track.training.shooting import ShootingLoss

DIVERGED_LOSS = 1e6  # the loss of a trial step after which the model diverges
_STALL_RATIO = 0.99  # an epoch has stalled unless its validation loss is below this × the best


@dataclass(frozen=True)
class OptimizerSchedule:
    """The settings of the two optimizer stages. `offline.fit` describes them."""

    adam_epochs: int
    learning_rate: float
    lbfgs_iterations: int
    patience: int


class ShootingModule(LightningModule):
    """Multiple shooting with Adam on minibatches, and then with L-BFGS on the full batch.

    Each stage stops early when the validation loss stalls. The `state_dict` has everything that
    a resumed fit needs, including the best parameters so far.

    Args:
        shooting_loss: The loss of the model over the recording's segments.
        parametrizations: One for each fitted parameter, by its name in `shooting_loss`.
        schedule: The settings of the two stages.
    """

    shooting_loss: ShootingLoss

    def __init__(
        self,
        shooting_loss: ShootingLoss,
        parametrizations: Mapping[str, RelativeParametrization],
        schedule: OptimizerSchedule,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.schedule = schedule
        self.parameter_names = list(parametrizations)
        # Not a submodule, or DDP would broadcast the recording at every step.
        self.__dict__["shooting_loss"] = shooting_loss
        network = getattr(shooting_loss.field.model, "network", None)
        self.description = network.describe_structure() if isinstance(network, Model) else {}

        # The names below are keys of stored checkpoints.
        self.coordinates = nn.ModuleList(parametrizations.values())
        self.best = nn.Buffer(self._flatten_parameters().detach().clone())
        self.best_loss = nn.Buffer(torch.tensor(math.inf, dtype=torch.float64))
        self.polish_loss = nn.Buffer(torch.zeros_like(self.best_loss))  # when L-BFGS started
        self.stalled = nn.Buffer(torch.tensor(0))  # consecutive stalled epochs
        self.epochs = nn.Buffer(torch.tensor(0))
        self.signature = nn.Buffer(_compute_fingerprint(shooting_loss))

    @property
    def is_lbfgs_stage(self) -> bool:
        """Whether the Adam stage has ended, or was disabled."""
        return bool(self.polish_loss > 0) or self.schedule.adam_epochs == 0

    @property
    def has_converged(self) -> bool:
        """Whether the L-BFGS stage has stalled for `patience` epochs."""
        return self.is_lbfgs_stage and bool(self.stalled >= self.schedule.patience)

    def compute_model_parameters(self) -> dict[str, Tensor]:
        """Return the value of each fitted parameter, by its name in the loss."""
        pairs = zip(self.parameter_names, self.coordinates, strict=True)
        return {name: parametrization() for name, parametrization in pairs}

    def forward(self, segments: Tensor) -> Tensor:
        """Return the loss over the segments with these indices, at most `DIVERGED_LOSS`."""
        parameters = self.compute_model_parameters()
        with suppress(DivergenceError):
            loss = torch.func.functional_call(self.shooting_loss, parameters, segments)
            if loss < DIVERGED_LOSS:
                return loss
        return DIVERGED_LOSS + 0 * self._flatten_parameters().sum()  # with a zero gradient

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        self.shooting_loss.to(self.device)
        iterations = self.schedule.lbfgs_iterations
        return [
            torch.optim.Adam(self.parameters(), self.schedule.learning_rate),
            torch.optim.LBFGS(
                self.parameters(), max_iter=iterations, line_search_fn="strong_wolfe"
            ),
        ]

    def on_train_start(self) -> None:
        self.trainer.should_stop |= self.has_converged  # the checkpoint may be of the last epoch

    def training_step(self, segments: Tensor) -> None:
        adam, lbfgs = cast(list[Any], self.optimizers())
        optimizer = lbfgs if self.is_lbfgs_stage else adam
        # L-BFGS has absolute tolerances, so its loss is scaled to start near 1.
        loss_scale = float(self.polish_loss) or 1.0
        losses = []

        def evaluate_loss() -> Tensor:
            optimizer.zero_grad()
            loss = self(segments)
            self.manual_backward(loss / loss_scale)
            # All processes must see the same loss, or their line searches would differ.
            losses.append(self.trainer.strategy.reduce(loss.detach().clone(), reduce_op="mean"))
            return losses[-1] / loss_scale

        optimizer.step(closure=evaluate_loss)
        self.log("offline/training_loss", min(losses), prog_bar=True)

    def validation_step(self, segments: Tensor) -> None:
        loss = self.trainer.strategy.reduce(self(segments), reduce_op="mean")
        self.log(
            "offline/validation_loss", loss, prog_bar=True, sync_dist=True, batch_size=len(segments)
        )
        self.stalled.fill_(0 if loss < _STALL_RATIO * self.best_loss else int(self.stalled) + 1)
        if loss < self.best_loss:
            self.best_loss.copy_(loss)
            self.best.copy_(self._flatten_parameters())

    def on_train_epoch_end(self) -> None:
        self.epochs.add_(1)
        if self.is_lbfgs_stage:
            self.trainer.should_stop |= self.has_converged
        elif self.stalled >= self.schedule.patience or self.epochs >= self.schedule.adam_epochs:
            self.restore_best_parameters()
            self.polish_loss.copy_(self.best_loss.clamp(1e-30, 1.0))
            self.stalled.zero_()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["description"] = self.description

    def restore_best_parameters(self) -> None:
        """Load the parameters with the lowest validation loss, if validation has run."""
        if self.best_loss.isfinite():
            parameters = list(self.parameters())
            best_values = self.best.split([parameter.numel() for parameter in parameters])
            for parameter, value in zip(parameters, best_values, strict=True):
                parameter.data.copy_(value.view_as(parameter))

    def check_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        """Raise `InputError` if `checkpoint` is of a different model or recording."""
        if mismatch := find_description_mismatch(checkpoint.get("description"), self.description):
            raise InputError(f"Cannot resume the fit, since the model differs: {mismatch}")
        saved = checkpoint.get("state_dict", {})
        has_same_shapes = all(
            name in saved and saved[name].shape == tensor.shape
            for name, tensor in self.state_dict().items()
        )
        if not has_same_shapes or not torch.allclose(saved["signature"], self.signature, rtol=1e-4):
            raise InputError("Cannot resume the fit, since the model or the recording differs")

    def _flatten_parameters(self) -> Tensor:
        return nn.utils.parameters_to_vector(self.parameters())


class SegmentData(LightningDataModule):
    """Batches of segment indices: minibatches for Adam, and the full batch for L-BFGS.

    Args:
        training: The indices of the training segments.
        validation: The indices of the validation segments, which contribute no gradient.
        batch_size: The number of segments in a minibatch, summed over the processes.
        seed: The seed of the shuffling.
    """

    def __init__(self, training: range, validation: range, batch_size: int, seed: int) -> None:
        super().__init__()
        self.training = training
        self.validation = validation
        self.batch_size = batch_size
        self.seed = seed

    def setup(self, stage: str) -> None:
        # This runs in every process. A loader of indices needs no workers, the event file shares
        # the checkpoint's directory, and the LeafSpec warning is internal to Lightning.
        warnings.filterwarnings("ignore", ".*(num_workers|is not empty|LeafSpec)")

    def train_dataloader(self) -> DataLoader:
        assert self.trainer is not None
        is_full_batch = cast(ShootingModule, self.trainer.lightning_module).is_lbfgs_stage
        return self._make_loader(self.training, None if is_full_batch else self.batch_size)

    def val_dataloader(self) -> DataLoader:
        return self._make_loader(self.validation, None)

    def _make_loader(self, segments: Any, batch_size: int | None) -> DataLoader:
        assert self.trainer is not None
        process_count = self.trainer.world_size
        # The order depends only on the seed and the epoch, so a resumed fit repeats it.
        sampler: Any = DistributedSampler(
            segments,
            num_replicas=process_count,
            rank=self.trainer.global_rank,
            shuffle=batch_size is not None,
            seed=self.seed,
        )
        local_size = min(math.ceil((batch_size or len(segments)) / process_count), len(sampler))
        return DataLoader(segments, local_size, sampler=sampler, drop_last=True)


def _compute_fingerprint(shooting_loss: ShootingLoss) -> Tensor:
    """Return the 1-norms of the data and of the model's tensors before the fit."""
    model_tensors = shooting_loss.field.model.state_dict().values()
    tensors = [shooting_loss.targets, shooting_loss.times, *model_tensors]
    return torch.stack([tensor.double().abs().sum() for tensor in tensors])
