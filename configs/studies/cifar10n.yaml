# Real annotators' mistakes: CIFAR-10N (Wei et al., ICLR 2022) under the frozen recipe. docs/results.md describes the table.
#   python cli.py sweep configs/studies/cifar10n.yaml --data.root DIR --data.table labels.csv --out runs/cifar10n
base: ../own-images.yaml
set:
  data.true_label_column: truth
  data.image_size: 112
  model.cached_views: 1  # orientation matters
  model.test_views: 1
  model.int8: false
  data.join_copies: false  # the validation split is then the same on any machine
axes:
  model.loss:
    Held-out: losses.HeldOutLoss
    Cross-entropy: torch.nn.CrossEntropyLoss
    GCE: losses.GCELoss
  data.label_column: [aggregate, worst]
  seed_everything: [0, 1, 2]
