# A small study on synthetic lesions: a few minutes on two cores, and nothing to download.
base: ../../exp.yaml
set:
  trainer.max_epochs: 12
axes:
  model.loss:
    Cross-entropy: torch.nn.CrossEntropyLoss
    GCE: losses.GCELoss
    Held-out: losses.HeldOutLoss
  data.noise:
    clean: null
    asym 0.4: {class_path: datamodules.AsymmetricNoise, init_args: {rate: 0.4}}
  seed_everything: [0, 1]
attack:
  cells:
    - {data.noise: clean, seed_everything: 0}
  subset: 100
