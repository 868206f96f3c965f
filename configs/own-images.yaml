# The frozen-backbone recipe on your own images; docs/tutorials.md has a tutorial.
#   python cli.py fit --config configs/own-images.yaml --data.root DIR --data.table labels.csv
seed_everything: 0
data:
  class_path: datamodules.ImageTableDataModule
  init_args:
    root: data/images
    table: labels.csv  # CSV, TSV or .xlsx; usual column names are recognised
    image_size: [168, 224]  # height and width, in multiples of 14; other aspect ratios are padded (resize_mode)
    batch_size: null  # follows the number of images, so that a small set still gets enough steps
model:
  loss:
    class_path: losses.HeldOutLoss  # weighs each label against out-of-fold predictions; docs/method.md
  backbone: vit_small_patch14_dinov2.lvd142m
  frozen: true
  int8: true  # on a CPU without bf16, for the training images' features; scores are of the float32 network
  layers: [2, 5, 7, 9, 11]
  pooling: [token, centre]  # [token, mean] if what matters can be anywhere in the image
  cached_views: 2  # unchanged, and rotated by 180°; set both view counts to 1 if orientation matters
  test_views: 2
  hidden: 256
  dropout: 0.5
  optimizer:
    class_path: torch.optim.AdamW
    init_args: {lr: 1.0e-3, weight_decay: 0.05}
trainer:
  max_epochs: 12
