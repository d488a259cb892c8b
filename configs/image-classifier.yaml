# itwin-profile train configs/image-classifier.yaml
# An image classifier with a scheduler, metrics, early stopping and a test set.

measure_gpu_data: true
warmup_time: 1

epochs: 20
early_stopping_patience: 5
checkpoints_location: checkpoints/image-classifier
config:
  batch_size: 64
  loss: {_target_: torch.nn.CrossEntropyLoss, label_smoothing: 0.1}
  optimizer: sgd
  optim_lr: 0.1
  optim_momentum: 0.9
  lr_scheduler: cosine
  gradient_clip_norm: 1.0
metrics:   # With these options, neither waits for the GPU.
  top_1: &accuracy
    _target_: torchmetrics.classification.MulticlassAccuracy
    num_classes: 10
    average: micro
    validate_args: false
  top_3: {<<: *accuracy, top_k: 3}

model: {_target_: itwin_profile.trainer.digits.DigitsNet}
train_dataset: {_target_: itwin_profile.trainer.digits.load_digits, split: train}
validation_dataset: {_target_: held_out_digits.load, half: 0}
test_dataset: {_target_: held_out_digits.load, half: 1}

logger:
  _target_: itwin_profile.loggers.MLFlowLogger
  experiment_name: image-classifier
