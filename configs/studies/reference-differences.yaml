# FL + SR at asym 0.4, where the reference study is far ahead of us: the ways in which its script main.py
# differs from its README and from us.
base: ../reference.yaml
set:
  data.noise:
    class_path: datamodules.AsymmetricNoise
    init_args:
      rate: 0.4
      pairs: {NV: MEL, MEL: NV, BCC: BKL, BKL: BCC, VASC: DF, DF: VASC, AKIEC: VASC}
axes:
  model:
    unit logits:
      class_path: &plain lightning_modules.NoisyClassifier
      init_args:
        loss:
          class_path: losses.SparseRegularization
          init_args:
            loss: &focal {class_path: losses.FocalLoss, init_args: {gamma: 0.5, detach_weight: true}}
            normalize: true
    script's penalty:
      class_path: *plain
      init_args:
        loss:
          class_path: losses.SparseRegularization
          init_args: {loss: *focal, p: 0.01, lambda0: 10, rho: 1.02}
    script's optimiser:
      class_path: *plain
      init_args:
        loss: {class_path: losses.SparseRegularization, init_args: {loss: *focal}}
        optimizer: &sgd {class_path: torch.optim.SGD, init_args: {lr: 1.0e-4, momentum: 0.9, weight_decay: 1.0e-4}}
    all three:
      class_path: *plain
      init_args:
        loss:
          class_path: losses.SparseRegularization
          init_args: {loss: *focal, normalize: true, p: 0.01, lambda0: 10, rho: 1.02}
        optimizer: *sgd
  seed_everything: [0, 1, 2]
