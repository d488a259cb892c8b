# itwin-profile train configs/gan.yaml
# A subclass with two models and two optimisers. `noise_size` is a key of its own.

_target_: gan.GANTrainer

measure_gpu_data: true
warmup_time: 1

epochs: 20
checkpoints_location: checkpoints/gan
config:
  batch_size: 64
  optim_lr: 0.0002
  optim_betas: [0.5, 0.999]
  noise_size: 32

model: {_target_: gan.generator, noise_size: "${config.noise_size}"}
discriminator: {_target_: gan.discriminator}
train_dataset: {_target_: itwin_profile.trainer.digits.load_digits}

logger:
  _target_: itwin_profile.loggers.MLFlowLogger
  experiment_name: gan
