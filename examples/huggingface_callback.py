"""The Hugging Face callback on a tiny language model, which needs no download.

python examples/huggingface_callback.py
"""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from itwin_profile.integrations.transformers import GPUMonitorCallback

config = GPT2Config(vocab_size=100, n_positions=32, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
texts = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(100, (512, 32))]
arguments = TrainingArguments("tiny-gpt", num_train_epochs=2, per_device_train_batch_size=8, report_to="tensorboard")
callback = GPUMonitorCallback(warmup_time=0)
Trainer(GPT2LMHeadModel(config), arguments, train_dataset=texts, callbacks=[callback]).train()

summary = callback.monitor.summary
print(f"{summary.tokens} tokens; joules per token: {summary.energy_per_token_J or 'no GPU was measured'}")
