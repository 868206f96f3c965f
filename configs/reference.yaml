# The recipe and split of the reference study, github.com/e-wxy/NL-Sparse-Regularization.
# It departs from the original in three ways:
#  - Training takes one of eight cached draws of its flips, rotation and crop, in place of a fresh one.
#    That makes an epoch take a fraction of a second.
#  - Validation is 10% of the training images, held out by lesion, in place of the official 193
#    images, which hold one DF and three VASC. As in the original, its labels are clean.
#  - The backbone's BatchNorm statistics stay fixed, and the head's input is standardised.
seed_everything: 0
data:
  class_path: datamodules.ISIC2018DataModule
  init_args:
    root: data/isic2018
    split: reference  # by image: a third of its test images share a lesion with training
    clean_validation: true
    image_size: 224
    resize_mode: crop
    batch_size: 64
    train_transforms:
      - class_path: albumentations.HorizontalFlip
      - class_path: albumentations.VerticalFlip
      - class_path: albumentations.Rotate
        init_args: {limit: [-30, 30], p: 1.0}  # with black corners
    crop_scale: [0.4, 1.0]
    crop_last: true
model:
  loss:
    class_path: losses.FocalLoss
    init_args: {gamma: 0.5, detach_weight: true}
  backbone: densenet201.tv_in1k
  frozen: true
  augmented_views: 8  # on a GPU take 50: each draw costs seconds there, and the head can memorise less of more
  hidden: 256
  hidden_norm: true
  optimizer:
    class_path: torch.optim.AdamW
    init_args: {lr: 1.0e-3, weight_decay: 1.0e-4}
  scheduler:
    class_path: torch.optim.lr_scheduler.CosineAnnealingLR
    init_args: {T_max: 100}
trainer:
  max_epochs: 100
  gradient_clip_val: 5.0
