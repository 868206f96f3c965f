# Missing labels on synthetic lesions that show any of six signs. It downloads nothing, and takes about a minute.
seed_everything: 0
data:
  class_path: datamodules.DemoDataModule
  init_args:
    multi_label: true
    image_size: 40
    batch_size: 64
    crop_scale: [0.9, 1.0]  # a smaller crop would remove labelled signs
    noise:
      class_path: datamodules.MissingLabels
      init_args: {rate: 0.5}
model:
  loss:
    class_path: losses.SPLC
  backbone: test_resnet  # timm's smallest ResNet
  pretrained: false
  optimizer:
    class_path: torch.optim.AdamW
    init_args: {lr: 3.0e-3, weight_decay: 0.05}
trainer:
  max_epochs: 15
