# Multi-label training with missing labels; docs/data.md describes the table.
#   python cli.py fit --config configs/multi-label.yaml --data.root DIR --data.table labels.csv
seed_everything: 0
data:
  class_path: datamodules.ImageTableDataModule
  init_args:
    root: data/images
    table: labels.csv  # cells such as a|b, or a column of 0 and 1 for each class
    multi_label: true
    image_size: 336  # 224 caches in under half the time, and finds small objects less well
    batch_size: null  # follows the number of images
model:
  loss:
    class_path: losses.HillLoss  # losses.BCELoss if no label is missing
  backbone: vit_small_patch14_dinov2.lvd142m
  frozen: true
  layers: [11]
  pooling: [token, max]
  cached_views: 1
  dropout: 0.85  # with less, the head memorises which labels are missing
  optimizer:
    class_path: torch.optim.AdamW
    init_args: {lr: 1.0e-3, weight_decay: 0.05}
trainer:
  max_epochs: 40
