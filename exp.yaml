# The starter experiment. It downloads nothing, and takes about a minute on two cores.
seed_everything: 0
data:
  class_path: datamodules.DemoDataModule  # synthetic lesions; configs/ has real data
  init_args:
    image_size: 40
    batch_size: 64
    crop_scale: [0.7, 1.0]
    noise:
      class_path: datamodules.SymmetricNoise
      init_args: {rate: 0.3}
model:
  loss:
    class_path: losses.SparseRegularization
    init_args:
      loss:
        class_path: losses.FocalLoss
        init_args: {gamma: 0.5}
      tau: 0.5
      p: 0.1
      lambda0: 0.3  # the weight starts low and grows: a high initial weight suppresses rare classes
      rho: 1.12
  backbone: test_resnet  # timm's smallest ResNet
  pretrained: false
  optimizer:
    class_path: torch.optim.AdamW
    init_args: {lr: 3.0e-3, weight_decay: 0.05}
trainer:
  max_epochs: 20
