# Kinds and rates of noise that the default recipe was not tuned on.
base: ../isic2018-cpu.yaml
axes:
  model.loss:
    Held-out: losses.HeldOutLoss
    Cross-entropy: torch.nn.CrossEntropyLoss
  data.noise:
    sym 0.2: {class_path: datamodules.SymmetricNoise, init_args: {rate: 0.2}}
    sym 0.6: {class_path: datamodules.SymmetricNoise, init_args: {rate: 0.6}}
    asym 0.25: {class_path: datamodules.AsymmetricNoise, init_args: {rate: 0.25}}
    cycle 0.3:
      class_path: datamodules.AsymmetricNoise
      init_args:
        rate: 0.3
        pairs: {MEL: NV, NV: BCC, BCC: AKIEC, AKIEC: BKL, BKL: DF, DF: VASC, VASC: MEL}
    undercalled 0.3:
      class_path: datamodules.AsymmetricNoise
      init_args:
        rate: 0.3
        pairs: {MEL: [NV, BKL], BCC: BKL, AKIEC: BKL}
  seed_everything: [0, 1, 2]
