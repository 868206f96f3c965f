# The default frozen recipe compared with cross-entropy and GCE, with all else equal.
base: ../isic2018-cpu.yaml
axes:
  model.loss:
    Held-out: losses.HeldOutLoss
    Cross-entropy: torch.nn.CrossEntropyLoss
    GCE: losses.GCELoss
  data.noise:
    clean: null
    sym 0.4: {class_path: datamodules.SymmetricNoise, init_args: {rate: 0.4}}
    asym 0.4: {class_path: datamodules.AsymmetricNoise, init_args: {rate: 0.4}}
    instance 0.3: {class_path: datamodules.InstanceNoise, init_args: {rate: 0.3}}
    weak classifier 0.3: {class_path: datamodules.WeakClassifierNoise, init_args: {rate: 0.3, per_group: true}}
  seed_everything: [0, 1, 2]
