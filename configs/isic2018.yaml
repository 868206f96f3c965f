# Fine-tuning, for GPUs: one config for every kind and rate of noise, and for none.
# docs/results.md says what has been measured of it.
seed_everything: 0
data:
  class_path: datamodules.ISIC2018DataModule
  init_args:
    root: data/isic2018  # --data.download true fetches it
    image_size: [168, 224]  # the whole 4:3 image, in patches of 14
    batch_size: 128  # the global batch, whatever --trainer.devices is
    crop_scale: [0.35, 1.0]
    train_transforms:
      - class_path: albumentations.Rotate
        init_args: {limit: [-180, 180], border_mode: 4, p: 1.0}  # 4 fills the corners by reflection
      - class_path: albumentations.HorizontalFlip
      - class_path: albumentations.ColorJitter
        init_args: {brightness: [0.8, 1.2], contrast: [0.8, 1.2], saturation: [0.8, 1.2], hue: [0.0, 0.0], p: 1.0}
      - class_path: albumentations.MultiplicativeNoise  # the white balance
        init_args: {multiplier: [0.95, 1.05], per_channel: true, p: 1.0}
model:
  loss:
    class_path: losses.HeldOutLoss  # weighs each label against out-of-fold predictions; docs/method.md
  backbone: vit_small_patch14_dinov2.lvd142m
  layers: [11]
  pooling: [token, centre]
  held_out_layers: [2, 5, 7, 9, 11]  # the noise estimator uses frozen features of these blocks
  drop_path: 0.1
  test_views: 8  # four flips of the image, and four of its central 80%
  ema_decay: 0.99
  optimizer:
    class_path: torch.optim.AdamW
    init_args: {lr: 1.0e-4, weight_decay: 0.05}
  layer_decay: 0.8
  head_lr_scale: 10
trainer:
  max_epochs: 15
  gradient_clip_val: 1.0
