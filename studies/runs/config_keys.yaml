# These count only when they are set, so that adding a setting to a class changes no existing run's or trial's digest.
optional:
  - model.mixup
  - model.monitor
  - model.monitor_mode
  - model.augmented_views
  - model.held_out_layers
  - model.int8
  - data.sampler
  - data.crop_last
  - data.multi_label
  - data.true_label_column
  - data.noise.per_group
  - data.rater_columns
  - data.rater_id_column
  - data.verified_column
  - data.verified_values
  - data.sheet
  - data.rest_class
  - data.keep_labels
  - data.blank_labels
  - data.class_level
  - data.skip_unusable
  - model.scheduler_interval

# These decide a run's location and speed, not its result. The data's content is compared by its digest.
operational:
  - ckpt_path
  - wandb
  - model.compile
  - data.root
  - data.table
  - data.val_table
  - data.test_table
  - data.download
  - data.mirror
  - data.num_workers
  - data.join_copies
  - trainer.accelerator
  - trainer.strategy
  - trainer.devices
  - trainer.num_nodes
  - trainer.default_root_dir
  - trainer.logger
  - trainer.enable_progress_bar
  - trainer.enable_model_summary
  - trainer.log_every_n_steps
  - trainer.profiler
