"""Knows nothing of the profiler, and tells which callbacks its trainer has."""

import simgpu
from scripted import tell
from tiny_gpt import trainer
from transformers import TrainerCallback


class Works(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        simgpu.boards()[args.process_index].work(0.05)


made = trainer([Works()], report_to="mlflow", ddp_backend="gloo")
tell(callbacks=[type(each).__name__ for each in made.callback_handler.callbacks])
made.train()
