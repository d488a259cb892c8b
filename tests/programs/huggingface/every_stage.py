"""Runs the example, then evaluates, fails and resumes, and ends on an exception: every_stage.py EXAMPLE"""

import copy
import pickle
import runpy
import sys
import time

from scripted import tell
from tiny_gpt import Texts, trainer
from transformers import TrainerCallback

from itwin_profile.integrations.transformers import GPUMonitorCallback
from itwin_profile.monitor import running_call

runpy.run_path(sys.argv[1])


class Copies(TrainerCallback):
    def on_step_end(self, args, state, control, model, **kwargs):
        assert b"itwin_profile" not in pickle.dumps(copy.deepcopy(model))


measures = GPUMonitorCallback(savedir="whole", peak_tflops=1e-3)
whole = trainer([measures, Copies()], gradient_accumulation_steps=3, eval_strategy="epoch")
whole.train()
whole.evaluate()
whole.predict(Texts())
tell(hooks=len(whole.model._forward_pre_hooks), running=running_call() is not None)


class Breaks(TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == 5:
            raise ValueError("bad batch")


callback = GPUMonitorCallback(savedir="resumed")
options = {"save_steps": 4, "include_num_input_tokens_seen": "non_padding"}
try:
    trainer([Breaks(), callback], **options).train()
except ValueError:
    while running_call() is not None:
        time.sleep(0.05)
trainer([callback], **options).train(resume_from_checkpoint="out/checkpoint-4")

first, second = (trainer([Breaks(), GPUMonitorCallback(savedir=name)]) for name in ("caught", "uncaught"))
try:
    first.train()
except ValueError:
    second.train()
