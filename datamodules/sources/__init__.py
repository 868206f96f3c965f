"""Where rows of (file, label, group, split) come from: ISIC 2018, a table, directories, the demo."""
