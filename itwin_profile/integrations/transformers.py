"""`GPUMonitorCallback` for Hugging Face's `Trainer`."""

import functools
import os
import sys
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from itwin_profile.common.log import log_error, suppress_and_warn
from itwin_profile.common.ranks import Rank, discover_rank
from itwin_profile.errors import import_extra
from itwin_profile.integrations.callback_session import CallbackSession, never_raises, with_settings_signature
from itwin_profile.integrations.tracking_config import LoggerSpec, TrackingConfig
from itwin_profile.integrations.transformers_exits import ExitWatcher, clear_up_after_exceptions
from itwin_profile.integrations.transformers_flops import DenseTransformer, UnknownFlopsError
from itwin_profile.loggers.mlflow.target import MLflowTarget, resolve_target
from itwin_profile.monitor import GPUMonitor
from itwin_profile.monitor.fetches import training_batch_counts
from itwin_profile.monitor.phases import note_precision, note_unknown_flops, step
from itwin_profile.monitor.precision import precision_name

__all__ = ["GPUMonitorCallback"]

if TYPE_CHECKING:
    TrainerCallback = object
else:
    TrainerCallback = import_extra("transformers", "transformers").TrainerCallback


class GPUMonitorCallback(TrainerCallback):
    """Measures every rank's GPU during train, evaluate and predict, and logs to the trackers in `report_to`.

    `logger` is one of ours, to log to as well. `settings` are those of `GPUMonitor`.
    """

    @with_settings_signature
    def __init__(self, logger: Any = None, **settings: Any) -> None:
        self._session = CallbackSession(logger, settings)
        self._exits: ExitWatcher | None = None
        self._inputs: _InputCounter | None = None
        self._is_training = False
        self._mlflow: MLflowTarget | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_exits": None, "_inputs": None, "_is_training": False}

    @property
    def monitor(self) -> GPUMonitor | None:
        """That of the current or the last call in this process."""
        return self._session.monitor

    @never_raises
    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any) -> None:
        self._mlflow = None
        self._start(args)
        self._is_training = True
        self._inputs = _InputCounter(self._exits and self._exits.trainer, state, model)
        note_precision(_precision(args, model))

    @never_raises
    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop()

    @never_raises
    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._session.enter("epoch")

    @never_raises
    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._session.leave("epoch")
        if control.should_evaluate:
            self._session.enter("evaluation")

    @never_raises
    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._session.leave("evaluation")  # A later callback may have called it off.

    @never_raises
    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._inputs is not None:
            step(*self._inputs.take(args, state))
        if control.should_evaluate:
            self._session.enter("evaluation")

    @never_raises
    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._exits is None:  # No hook comes before the first batch of a call of its own.
            self._start(args)
        self._session.enter("evaluation")

    @never_raises
    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._end_evaluation()

    @never_raises
    def on_predict(self, args: Any, state: Any, control: Any, metrics: Any = None, **kwargs: Any) -> None:
        self._end_evaluation()

    def _end_evaluation(self) -> None:
        self._session.leave("evaluation")
        if not self._is_training:
            self._stop()

    def _start(self, args: Any) -> None:
        clear_up_after_exceptions()
        self._stop(failed=True)  # A call that is still open has raised.
        rank = Rank(args.process_index, args.local_process_index, args.world_size)
        rank = replace(rank, multi_node=rank.world_size > 1 and discover_rank().multi_node)
        self._exits = ExitWatcher(self._after_exception, lambda: self._stop(failed=True))
        strategy = "deepspeed" if args.deepspeed else "fsdp" if args.fsdp else "ddp"
        self._session.start(rank, strategy, lambda: self._find_trackers(args, rank))

    def _stop(self, failed: bool = False) -> None:
        if (exits := self._exits) is not None:
            exits.cancel()
        self._forget_call()
        self._session.stop(failed)

    @never_raises
    def _after_exception(self) -> None:
        """On another thread, so the phases are left to the next call."""
        self._forget_call()
        if self.monitor is not None:
            self.monitor.stop(failed=True)

    def _forget_call(self) -> None:
        if self._inputs is not None:
            self._inputs.close()
        self._exits = self._inputs = None
        self._is_training = False

    def _find_trackers(self, args: Any, rank: Rank) -> TrackingConfig:
        """The trainer's own integrations come before us, and have opened their runs."""
        # The trainer ends its run with training. An evaluation that follows still belongs there.
        self._mlflow = self._mlflow or resolve_target(None, rank)
        specs, report_to = [], args.report_to or ()
        if "tensorboard" in report_to:
            folder = getattr(args, "logging_dir", None) or os.environ.get("TENSORBOARD_LOGGING_DIR")
            with suppress_and_warn("GPU metrics do not go to tensorboard"):
                specs.append(LoggerSpec.in_folder("tensorboard", folder or os.path.join(args.output_dir, "runs")))
        if "wandb" in report_to and (run := getattr(sys.modules.get("wandb"), "run", None)) is not None:
            with suppress_and_warn("GPU metrics do not go to wandb"):
                specs.append(LoggerSpec.beside_wandb_run(run))
        return TrackingConfig(self._mlflow, tuple(specs))


def _precision(args: Any, model: Any) -> str | None:
    if args.bf16 or args.fp16:
        return "bf16" if args.bf16 else "fp16"
    if args.deepspeed or os.environ.get("ACCELERATE_MIXED_PRECISION", "no") != "no":  # They have settings of their own.
        return None
    return precision_name(str(getattr(model, "dtype", "")), model)


class _InputCounter:
    """Counts what the trainer's `training_step` is given, because callbacks see no batches.

    A hook on the model would be saved and copied with it. The trainer's own count of tokens is off by default:
    it costs a collective and a wait for the GPU.
    """

    def __init__(self, trainer: Any, state: Any, model: Any) -> None:
        self._samples = self._tokens = 0
        self._flops = 0.0
        self._job_tokens = state.num_input_tokens_seen
        self._undo = ExitStack()
        self._transformer: DenseTransformer | None = None
        try:
            self._transformer = DenseTransformer.of(model)
        except Exception as error:
            self._stop_counting_flops(error)
        if (training_step := getattr(trainer, "training_step", None)) is None:
            return

        @functools.wraps(training_step)
        def counted_step(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            with suppress_and_warn("samples and tokens are not counted"):
                self._count(inputs)
            return training_step(model, inputs, *args, **kwargs)

        if "training_step" in vars(trainer):
            self._undo.callback(setattr, trainer, "training_step", training_step)
        else:
            self._undo.callback(vars(trainer).pop, "training_step", None)
        trainer.training_step = counted_step

    def take(self, args: Any, state: Any) -> tuple[int, int, float]:
        """This rank's samples, tokens and FLOPs since the last step."""
        samples, tokens = self._samples or args.train_batch_size * args.gradient_accumulation_steps, self._tokens
        before, now = self._job_tokens, state.num_input_tokens_seen
        knows_better = not tokens or getattr(args, "include_num_input_tokens_seen", None) == "non_padding"
        if now > before and knows_better:  # Shared out so that the ranks' parts add up to the trainer's count.
            rank, ranks = args.process_index, args.world_size
            tokens = (now + rank) // ranks - (before + rank) // ranks
        flops = self._flops if self._transformer else 0.0
        self._samples, self._tokens, self._flops, self._job_tokens = 0, 0, 0.0, now
        return samples, tokens, flops

    def _count(self, inputs: Any) -> None:
        counts = training_batch_counts(inputs)
        self._samples += counts.samples or 0
        self._tokens += counts.tokens
        if self._transformer is not None:
            try:
                self._flops += self._transformer.flops(inputs)
            except UnknownFlopsError as error:
                self._stop_counting_flops(error)

    def _stop_counting_flops(self, error: Exception) -> None:
        self._transformer = None
        log_error("cannot count the model's FLOPs", error)
        reason = error if isinstance(error, UnknownFlopsError) else "its layers cannot be read"
        note_unknown_flops(f"the model's FLOPs are not counted, since {reason}")

    def close(self) -> None:
        self._undo.close()
