# The best frozen-backbone recipe: one config for every kind and rate of noise, and for none.
# The first run caches the features, which takes minutes; each later run takes seconds.
seed_everything: 0
data:
  class_path: datamodules.ISIC2018DataModule
  init_args:
    root: data/isic2018  # --data.download true fetches it
    image_size: [168, 224]  # the whole 4:3 image, in patches of 14
    batch_size: 256
model:
  loss:
    class_path: losses.HeldOutLoss  # weighs each label against out-of-fold predictions; docs/method.md
  backbone: vit_small_patch14_dinov2.lvd142m
  frozen: true
  int8: true  # on a CPU without bf16, for the training images' features; scores are of the float32 network
  layers: [2, 5, 7, 9, 11]  # early blocks hold the colour and texture that the last one has dropped
  pooling: [token, centre]
  cached_views: 2
  test_views: 2
  hidden: 256
  dropout: 0.5
  optimizer:
    class_path: torch.optim.AdamW
    init_args: {lr: 1.0e-3, weight_decay: 0.05}
trainer:
  max_epochs: 12
