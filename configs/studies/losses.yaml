# Every loss, at its paper's settings, under the default frozen recipe.
base: ../isic2018-cpu.yaml
axes:
  model.loss:
    Held-out: losses.HeldOutLoss
    Noise-adaptive: losses.NoiseAdaptiveLoss
    Cross-entropy: torch.nn.CrossEntropyLoss
    Focal: losses.FocalLoss
    Focal + SR:
      class_path: losses.SparseRegularization
      init_args:
        loss: losses.FocalLoss
    GCE: losses.GCELoss
    SPLC: losses.SPLC
    Hill: losses.HillLoss
    MAE: losses.MAELoss
    RCE: losses.RCELoss
    SCE:
      class_path: losses.WeightedSum
      init_args:
        losses: [torch.nn.CrossEntropyLoss, losses.RCELoss]
        weights: [0.1, 1.0]
    NCE: losses.NCELoss
    NFL: losses.NFLLoss
    NCE + RCE:
      class_path: losses.WeightedSum
      init_args:
        losses: [losses.NCELoss, losses.RCELoss]
        weights: [1.0, 1.0]
    NCE + MAE:
      class_path: losses.WeightedSum
      init_args:
        losses: [losses.NCELoss, losses.MAELoss]
        weights: [1.0, 1.0]
    AGCE: losses.AGCELoss
    AUL: losses.AULLoss
    AEL: losses.AELLoss
    NCE + AGCE:
      class_path: losses.WeightedSum
      init_args:
        losses: [losses.NCELoss, {class_path: losses.AGCELoss, init_args: {a: 6.0, q: 1.5}}]
        weights: [1.0, 4.0]
    ANL-CE:
      class_path: losses.WeightedSum
      init_args:
        losses: [losses.NCELoss, losses.NNCELoss]
        weights: [5.0, 5.0]
    JAL-CE:
      class_path: losses.WeightedSum
      init_args:
        losses: [losses.NCELoss, losses.AMSELoss]
        weights: [1.0, 1.0]
    ELR: losses.ELRLoss
    Cross-entropy, then GCE:
      class_path: losses.Switch
      init_args:
        before: torch.nn.CrossEntropyLoss
        after: losses.GCELoss
        at_epoch: 4
    Logit-adjusted:
      class_path: losses.LogitAdjustment
      init_args:
        loss: torch.nn.CrossEntropyLoss
  data.noise:
    clean: null
    sym 0.4: {class_path: datamodules.SymmetricNoise, init_args: {rate: 0.4}}
    asym 0.4: {class_path: datamodules.AsymmetricNoise, init_args: {rate: 0.4}}
  seed_everything: [0, 1, 2]
