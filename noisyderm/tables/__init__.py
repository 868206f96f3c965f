"""Label tables: file -> cells (``parts.read_table``) -> ``schema.TableSchema`` -> rows (``label_table``)."""
