defaults:
  devices: 1
  default_root_dir: runs
  logger: false
  enable_model_summary: false
  enable_checkpointing: false
  use_distributed_sampler: false
  num_sanity_val_steps: 0

# The allowed values as Python prints them, and the effect of any other.
restricted:
  limit_test_batches:
    allowed: [None, '1.0']
    reason: the scores would be of part of the test set
  limit_predict_batches:
    allowed: [None, '1.0']
    reason: images would be missing from the predictions
  overfit_batches:
    allowed: ['0', '0.0']
    reason: it replaces the sampler; limit_train_batches trains on less
  barebones:
    allowed: ['False']
    reason: it turns off the scores and checkpoints that a run consists of
