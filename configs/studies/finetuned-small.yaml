# The fine-tuning recipe on a small pretrained network at a small size, so that a CPU can run it.
base: ../isic2018.yaml
set:
  data.image_size: [72, 96]
  data.batch_size: 64
  model.backbone: mobilenetv3_small_050.lamb_in1k
  model.layers: null
  model.pooling: [mean, centre]
  model.held_out_layers: [1, 2, 3, 4]
  model.optimizer.lr: 1.0e-3
  model.head_lr_scale: 3
  model.test_views: 2
  trainer.max_epochs: 5
axes:
  model.loss:
    Held-out: losses.HeldOutLoss
    Cross-entropy: torch.nn.CrossEntropyLoss
  data.noise:
    sym 0.4: {class_path: datamodules.SymmetricNoise, init_args: {rate: 0.4}}
    asym 0.4: {class_path: datamodules.AsymmetricNoise, init_args: {rate: 0.4}}
  seed_everything: [0, 1, 2]
