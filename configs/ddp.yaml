# torchrun --standalone --nproc-per-node 2 -m itwin_profile train configs/ddp.yaml
# Each rank measures its own GPU into its own worker run. Run it again with a higher `epochs` to resume.

measure_gpu_data: true
warmup_time: 1

strategy: ddp
epochs: 40
checkpoints_location: checkpoints/ddp
resume: true
config: {batch_size: 32}

model: {_target_: itwin_profile.trainer.digits.DigitsNet}
train_dataset: {_target_: itwin_profile.trainer.digits.load_digits, split: train}
validation_dataset: {_target_: itwin_profile.trainer.digits.load_digits, split: validation}

logger:
  _target_: itwin_profile.loggers.MLFlowLogger
  experiment_name: ddp
