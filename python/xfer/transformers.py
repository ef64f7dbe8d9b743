"""Compressed gradients for Hugging Face's Trainer. It serves transformers 5."""

from pathlib import Path
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from xfer._errors import ArgumentError, checked
from xfer._formats import CompressionLike
from xfer.torch import CompressionState, compress_gradients
from xfer.torch._compression import checked_compression
from xfer.torch._frames import local_of_caller

__all__ = ["CompressionCallback"]


class CompressionCallback(TrainerCallback):
    """Calls `xfer.torch.compress_gradients` on a Trainer's model, once that is wrapped in DDP.

    Each checkpoint gets each rank's residuals, and `resume_from_checkpoint` loads them. In a single
    process, the callback does nothing.
    """

    state: CompressionState | None  # None until training begins.

    @checked
    def __init__(
        self, trainer: Trainer, format: CompressionLike = "int8", error_feedback: bool = True
    ) -> None:
        self.state = None
        self._trainer = trainer  # A callback is given only the model without its wrapper.
        self._how = checked_compression(format)
        self._error_feedback = error_feedback
        self._compressed: nn.Module | None = None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        """Turns compression on, and loads the residuals if training resumes."""
        if args.world_size == 1:
            return
        model = self._trainer.model_wrapped
        if not isinstance(getattr(model, "_orig_mod", model), DistributedDataParallel):
            raise ArgumentError(
                "CompressionCallback needs DDP, and Trainer has not wrapped the model in it. With "
                "DeepSpeed, FSDP or tensor parallelism, give the group the option `compress` "
                "instead. Trainer also leaves DDP out if `evaluate` is called before `train`"
            )
        if self.state is None or model is not self._compressed:
            self.state = compress_gradients(model, self._how, self._error_feedback)
            self._compressed = model
        if folder := local_of_caller("_inner_training_loop", "resume_from_checkpoint"):
            self.state.load(folder)

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        """Adds the residuals to a checkpoint that training can resume from."""
        if self.state is not None and not args.save_only_model:
            trial = local_of_caller("_maybe_log_save_evaluate", "trial")
            run = Path(self._trainer._get_output_dir(trial))
            self.state.save(run / f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")
