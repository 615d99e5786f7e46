"""The training loop of one network, with checkpoints."""

import copy
import io
import logging
import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from shoutwatch.atomic_io import write_file_atomically
from shoutwatch.errors import ShoutwatchError
from shoutwatch_tools.models.learned.network import Network
from shoutwatch_tools.training.learned.excerpts import ExcerptSampler
from shoutwatch_tools.training.learned.loss import TrainingLoss
from shoutwatch_tools.training.learned.optimizer import create_optimizers
from shoutwatch_tools.training.learned.recipe import TrainingRecipe
from shoutwatch_tools.training.learned.scenes import BatchMixer

log = logging.getLogger(__name__)

WARM_UP_FRACTION = 0.02  # of the steps
EMA_STEPS = 1500  # the final weights are a moving average over about this many steps
MAX_GRADIENT_NORM = 2.0


class Trainer:
    """Trains a network on the sounds of `sampler`, with a checkpoint in `checkpoint_directory`.

    `fingerprint` identifies the data and settings, since only the same run may be resumed.
    """

    def __init__(
        self,
        sampler: ExcerptSampler,
        loss: TrainingLoss,
        checkpoint_directory: Path,
        fingerprint: str,
    ) -> None:
        self.recipe = sampler.recipe
        self._sampler, self._loss = sampler, loss
        self._checkpoint_path = checkpoint_directory / "network.pt"
        self._fingerprint = fingerprint
        torch.backends.cudnn.benchmark = True  # every batch has the same shape
        self._mixers: dict[int, BatchMixer] = {}  # of the current epoch only

    def create_network(self) -> Network:
        """Return a network with seeded random weights, on the recipe's device."""
        torch.manual_seed(self.recipe.seed)
        counts = self._loss.class_count, self._loss.kind_count
        return Network(self._sampler.layout, *counts, self.recipe.dropout).to(self.recipe.device)

    def train(self, network: Network) -> Network:
        """Train `network`, and return the moving average of its weights, in evaluation mode.

        Each epoch and each checkpoint interval has its own seed, so a resumed run on a CPU ends as
        an uninterrupted one does.
        """
        recipe, state = self.recipe, _TrainingState(network.train(), self.recipe)
        if self._checkpoint_path.exists():
            state.load(self._checkpoint_path, self._fingerprint)
        progress = tqdm(desc="training", initial=state.step, total=recipe.step_count, mininterval=5)
        with progress:
            while state.step < recipe.step_count:
                mixer, losses = self.get_mixer(state.step // recipe.epoch_steps), []
                torch.manual_seed(recipe.seed << 32 | state.step)
                for _ in range(min(recipe.checkpoint_steps, recipe.step_count - state.step)):
                    batch = mixer.mix(recipe.stream_count)
                    outputs = network(batch.log_mel, batch.band_mask)
                    losses.append(state.run_step(self._loss(outputs, batch)))
                    progress.update()
                progress.set_postfix(loss=torch.stack(losses).mean().item())
                state.save(self._checkpoint_path, self._fingerprint)
        return state.average

    def get_mixer(self, epoch: int) -> BatchMixer:
        """Return the mixer of `epoch`, rendering its excerpts at the first call."""
        if epoch not in self._mixers:
            self._mixers.clear()  # or two epochs' excerpts would be in memory at once
            recipe = self.recipe
            # A short run renders only one excerpt for each stream.
            count = min(recipe.excerpt_count, recipe.step_count * recipe.stream_count + 8)
            rng = np.random.default_rng([recipe.seed, epoch])
            self._mixers[epoch] = BatchMixer(self._sampler, count, rng)
        return self._mixers[epoch]


class _TrainingState:
    """All that a checkpoint holds."""

    def __init__(self, network: Network, recipe: TrainingRecipe) -> None:
        self.step, self._network, self._recipe = 0, network, recipe
        self.average = copy.deepcopy(network).eval()
        self._optimizers = create_optimizers(network, recipe.learning_rate, recipe.weight_decay)
        self._components = [network, self.average, *self._optimizers]
        self._tensors, self._average_tensors = (
            [tensor for tensor in module.state_dict().values() if tensor.is_floating_point()]
            for module in (network, self.average)
        )

    def run_step(self, loss: Tensor) -> Tensor:
        """Take one optimizer step on `loss`, update the average, and return `loss` detached."""
        self.step += 1
        network, progress = self._network, self.step / self._recipe.step_count
        schedule = min(progress / WARM_UP_FRACTION, 1) * (1 + math.cos(math.pi * progress)) / 2
        network.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), MAX_GRADIENT_NORM)
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = self._recipe.learning_rate * schedule
            optimizer.step()
        weight = max(1 / EMA_STEPS, 10 / (self.step + 9))
        torch._foreach_lerp_(self._average_tensors, self._tensors, weight)
        return loss.detach()

    def save(self, path: Path, fingerprint: str) -> None:
        buffer, states = io.BytesIO(), [component.state_dict() for component in self._components]
        torch.save((fingerprint, self.step, states), buffer)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_file_atomically(path, buffer.getvalue(), 0o644)

    def load(self, path: Path, fingerprint: str) -> None:
        stored_fingerprint, self.step, states = torch.load(path, "cpu", weights_only=True)
        if stored_fingerprint != fingerprint:
            raise ShoutwatchError(
                f"{path.parent}: left by a run with other data or options; repeat that command to "
                "resume it, or delete this directory to start anew"
            )
        for component, state in zip(self._components, states, strict=True):
            component.load_state_dict(state)
        log.info("resuming at step %d from %s", self.step, path)
