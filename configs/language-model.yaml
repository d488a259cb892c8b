# itwin-profile train configs/language-model.yaml
# A small Hugging Face model on batches that are dicts. It needs the extra `transformers`, and downloads nothing.

measure_gpu_data: true
warmup_time: 1

epochs: 3
config:
  batch_size: 8
  gradient_accumulation_steps: 4
  precision: bf16
  gradient_clip_norm: 1.0
  optimizer: {_target_: torch.optim.AdamW, lr: 3e-3, weight_decay: 0.01}
  lr_scheduler: {_target_: transformers.get_constant_schedule_with_warmup, num_warmup_steps: 4}
  lr_scheduler_interval: step

model:
  _target_: transformers.LlamaForCausalLM
  config:
    _target_: transformers.LlamaConfig
    vocab_size: 256
    hidden_size: 64
    intermediate_size: 128
    num_hidden_layers: 2
    num_attention_heads: 4
train_dataset: {_target_: sums.Sums, first: 0, count: 320}
validation_dataset: {_target_: sums.Sums, first: 320, count: 32}

logger:
  _target_: itwin_profile.loggers.MLFlowLogger
  experiment_name: language-model
