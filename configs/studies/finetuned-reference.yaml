# Fine-tuning on the reference study's split and noise, compared with cross-entropy on the same backbone. For GPUs.
base: ../isic2018.yaml
set:
  data.split: reference
axes:
  model.loss:
    Held-out: losses.HeldOutLoss
    Cross-entropy: torch.nn.CrossEntropyLoss
  data.noise:
    clean: null
    asym 0.1:
      class_path: datamodules.AsymmetricNoise
      init_args:
        rate: 0.1
        pairs: &pairs {NV: MEL, MEL: NV, BCC: BKL, BKL: BCC, VASC: DF, DF: VASC, AKIEC: VASC}
    sym 0.1: {class_path: datamodules.SymmetricNoise, init_args: {rate: 0.1}}
    asym 0.4:
      class_path: datamodules.AsymmetricNoise
      init_args:
        rate: 0.4
        pairs: *pairs
    sym 0.4: {class_path: datamodules.SymmetricNoise, init_args: {rate: 0.4}}
  seed_everything: [0, 1, 2]
slurm: {gpus_per_node: 1, cpus_per_task: 12, time: 60}  # for sweep --slurm
