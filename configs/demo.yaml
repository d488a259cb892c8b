# What `make demo` trains: a job whose GPU waits for its data. config.num_workers_dataloader=4 mends it.

measure_gpu_data: true
probing_interval: 0.5
warmup_time: 0

run_name: demo
epochs: 5
progress_bar: false
config:
  batch_size: 64
  optimizer: sgd
  optim_lr: 0.1

model:
  _target_: examples.slow_digits.wide_net
train_dataset:
  _target_: examples.slow_digits.SlowDigits
validation_dataset:
  _target_: itwin_profile.trainer.digits.load_digits
  split: validation

logger:
  _target_: itwin_profile.loggers.MLFlowLogger
  experiment_name: demo
