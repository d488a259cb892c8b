# itwin-profile train configs/several-loggers.yaml
# It needs the extra `tensorboard`.

measure_gpu_data: true
warmup_time: 1

epochs: 20
progress_bar: false

model: {_target_: itwin_profile.trainer.digits.DigitsNet}
train_dataset: {_target_: itwin_profile.trainer.digits.load_digits, split: train}
validation_dataset: {_target_: itwin_profile.trainer.digits.load_digits, split: validation}

logger:
  _target_: itwin_profile.loggers.LoggersCollection
  loggers:
    - _target_: itwin_profile.loggers.MLFlowLogger
      experiment_name: several-loggers
    - _target_: itwin_profile.loggers.TensorBoardLogger
      log_freq: 10   # also every tenth batch's loss
    - _target_: itwin_profile.loggers.ConsoleLogger
