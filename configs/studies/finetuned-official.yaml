# Fine-tuning on the official test set, compared with cross-entropy and GCE on the same backbone. For GPUs.
base: ../isic2018.yaml
axes:
  model.loss:
    Held-out: losses.HeldOutLoss
    Cross-entropy: torch.nn.CrossEntropyLoss
    GCE: losses.GCELoss
  data.noise:
    clean: null
    sym 0.1: {class_path: datamodules.SymmetricNoise, init_args: {rate: 0.1}}
    sym 0.2: {class_path: datamodules.SymmetricNoise, init_args: {rate: 0.2}}
    sym 0.4: {class_path: datamodules.SymmetricNoise, init_args: {rate: 0.4}}
    sym 0.6: {class_path: datamodules.SymmetricNoise, init_args: {rate: 0.6}}
    asym 0.4: {class_path: datamodules.AsymmetricNoise, init_args: {rate: 0.4}}
  seed_everything: [0, 1, 2]
slurm: {gpus_per_node: 1, cpus_per_task: 12, time: 60}  # for sweep --slurm
