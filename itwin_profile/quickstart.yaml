# itwin-profile train quickstart.yaml [key=value ...]

measure_gpu_data: true
probing_interval: 1   # seconds between samples
warmup_time: 1        # seconds before the charts begin; the energy covers them too
backend: auto         # with no GPU, `demo` shows the charts and findings on a simulated one

epochs: 40
config:
  batch_size: 32
  optim_lr: 0.001

model:
  _target_: itwin_profile.trainer.digits.DigitsNet
train_dataset:
  _target_: itwin_profile.trainer.digits.load_digits
  split: train
validation_dataset:
  _target_: itwin_profile.trainer.digits.load_digits
  split: validation

# With no tracking_uri here or in MLFLOW_TRACKING_URI, the runs go to a SQLite store in mllogs/.
logger:
  _target_: itwin_profile.loggers.MLFlowLogger
  experiment_name: quickstart
