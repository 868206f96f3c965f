# The multi-label losses by the rate of missing labels. The table's labels must be complete:
#   python cli.py sweep configs/studies/missing-labels.yaml --data.root DIR --data.table labels.csv --out runs/missing
base: ../multi-label.yaml
axes:
  model.loss:
    BCE: losses.BCELoss
    Asymmetric: losses.AsymmetricLoss
    Hill: losses.HillLoss
    SPLC: losses.SPLC
  data.noise:
    full labels: null
    60% missing: {class_path: datamodules.MissingLabels, init_args: {rate: 0.6}}
    one label: datamodules.SinglePositive
  seed_everything: [0, 1, 2]
