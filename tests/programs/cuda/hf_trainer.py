"""Hugging Face's `Trainer` with TF32, which evaluates as it goes."""

import lifetime  # isort: split

import argparse
import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int)
parser.add_argument("--callback", action="store_true", help="measure with our callback")
options = parser.parse_args()
BATCH_SIZE, LENGTH = 8, 512

config = LlamaConfig(
    vocab_size=4096, hidden_size=1024, intermediate_size=2816, num_hidden_layers=2, num_attention_heads=8
)
text = {"input_ids": torch.arange(LENGTH), "labels": torch.arange(LENGTH)}
arguments = TrainingArguments(
    "out",
    per_device_train_batch_size=BATCH_SIZE,
    max_steps=options.steps,
    tf32=True,
    eval_strategy="steps",
    eval_steps=options.steps // 3,
    save_strategy="no",
    disable_tqdm=True,
    report_to="none",
)
with torch.device("cuda"):
    model = LlamaForCausalLM(config)
trainer = Trainer(
    model, arguments, train_dataset=[text] * (options.steps * BATCH_SIZE), eval_dataset=[text] * BATCH_SIZE
)
if options.callback:
    from transformers import TrainerCallback

    from itwin_profile.integrations.transformers import GPUMonitorCallback

    class Began(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            self.at = time.time()

    class Ended(TrainerCallback):
        def on_train_end(self, *args, **kwargs):
            lifetime.end(began.at)

    for callback in (Ended(), GPUMonitorCallback(), began := Began()):
        trainer.add_callback(callback)
trainer.train()
if not options.callback:
    lifetime.end()
