data:
  class_path: datamodules.ISIC2018DataModule
  init_args: {root: ".", image_size: 32, resize_mode: crop, batch_size: 16, val_fraction: 0.2}
model:
  backbone: test_resnet
  pretrained: false
  dropout: 0.1
  optimizer: {class_path: torch.optim.AdamW, init_args: {lr: 3.0e-3}}
trainer: {max_epochs: 2, precision: 32-true}
