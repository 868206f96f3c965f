# CIFAR-10N's three raters, each with a transition matrix. cifar10n.yaml trains on their majority, `aggregate`.
#   python cli.py sweep configs/studies/cifar10n-raters.yaml --data.root DIR --data.table labels.csv --out runs/raters
base: ../own-images.yaml
set:
  data.rater_columns: [rater1, rater2, rater3]
  data.true_label_column: truth
  data.image_size: 112
  model.cached_views: 1  # orientation matters
  model.test_views: 1
  model.int8: false
  data.join_copies: false  # the validation split is then the same on any machine
axes:
  seed_everything: [0, 1, 2]
