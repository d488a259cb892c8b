"""A `Trainer` for a tiny model made from a config, with a data set that takes LOAD_S for each item."""

import os
import time

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments


class Texts(torch.utils.data.Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        time.sleep(float(os.environ.get("LOAD_S", 0.03)))  # LOAD
        tokens = torch.arange(8)
        return {"input_ids": tokens, "labels": tokens, "attention_mask": (tokens < 6).long()}


def trainer(callbacks, report_to="none", **options):
    config = GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    arguments = TrainingArguments(
        "out",
        per_device_train_batch_size=2,
        num_train_epochs=2,
        use_cpu=True,
        disable_tqdm=True,
        report_to=report_to,
        **options,
    )
    return Trainer(GPT2LMHeadModel(config), arguments, train_dataset=Texts(), eval_dataset=Texts(), callbacks=callbacks)
