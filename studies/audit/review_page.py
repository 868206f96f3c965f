"""The review page: its questions, and the images shown beside each."""

import io
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from datamodules import ImageTableDataModule, NoisyDataModule
from noisyderm.images.decoding import decode_image
from noisyderm.images.embeddings import OUTLIER_THRESHOLD, EmbeddingIndex
from noisyderm.io.files import map_in_threads
from studies.audit.result import AuditResult, AuditSummary, Status
from studies.pages import encode_data_url, write_page
from studies.runs.results.formatting import format_rate

_UNFLAGGED_COUNT = 200
_MAX_LABEL_COUNT = 1000
_MAX_QUEUE_LENGTH = 100  # of the outliers and the near-duplicates
_EXAMPLE_COUNT = 3
_EXAMPLE_POOL_SIZE = 500  # of all classes; small, as the page embeds them
_RELATED_COUNT = 4
_LIKELIEST_COUNT = 9
_LARGE_SIZE = 1600  # pixels on the longer side
_THUMBNAIL_SIZE = 320
_MAX_LARGE_COUNT = 250  # more images are scaled down, so that the file stays near 100 MB


class ReviewPage:
    def __init__(
        self, data: NoisyDataModule, result: AuditResult, embeddings: EmbeddingIndex, issues: pd.DataFrame,
        pairs: pd.DataFrame, outlier_scores: pd.Series, label_count: int | None,
    ) -> None:  # fmt: skip
        self.data = data
        self.table = data.table
        self.result = result
        self.embeddings = embeddings
        self.labels = data.decode_labels("given")
        self.groups = self.table["group"].to_numpy()
        self.rows_by_group = self.table.groupby("group").indices
        self.example_pools = self._select_example_pools(issues, outlier_scores)
        self.duplicates: dict[int, list[int]] = defaultdict(list)
        for first, second in pairs[["first", "second"]].to_numpy().tolist():
            self.duplicates[first].append(second)
            self.duplicates[second].append(first)
        label_count = label_count or min(issues["flagged"].sum() + _UNFLAGGED_COUNT, _MAX_LABEL_COUNT)
        shown = issues[issues["priority"] <= label_count].sort_values("priority")
        unlabelled = issues[issues["status"] == Status.UNLABELLED].head(min(label_count, _UNFLAGGED_COUNT))
        # Verification needs an answer to every flagged suggestion, shown or not.
        self.suggestions = result.collect_suggestions(pd.concat([issues[issues["flagged"]], shown]))
        self.items = []
        for queue, queued in (("labels", shown), ("unlabelled", unlabelled)):
            self.items += [self._build_item(queue, issue.Index, issue) for issue in queued.itertuples()]
        is_reviewed = data.image_list.rows.get("reviewed", pd.Series(False, self.table.index))
        outliers = outlier_scores.index.to_numpy()[: max(10, (outlier_scores > OUTLIER_THRESHOLD).sum())]
        conflicts = pairs[~pairs["same_group"] | (pairs["label_a"] != pairs["label_b"])]
        duplicates = pd.unique(conflicts[["first", "second"]].to_numpy().ravel())
        for queue, rows in (("unusual", outliers), ("copies", duplicates)):
            self.items += [self._build_item(queue, row) for row in rows[~is_reviewed[rows]][:_MAX_QUEUE_LENGTH]]

    def _select_example_pools(self, issues: pd.DataFrame, outlier_scores: pd.Series) -> list[np.ndarray]:
        """Select example rows for each class: verified ones first, and no outlier or probable label error."""
        scores = issues["score"].groupby(level=0).max().reindex(self.table.index).fillna(0)
        is_clean = (scores < 0.2) & (outlier_scores.sort_index() < OUTLIER_THRESHOLD) & (self.table["split"] != "test")
        shuffled = self.table[is_clean].sample(frac=1, random_state=0)
        rows = shuffled.sort_values("verified", ascending=False, kind="stable").index.to_numpy()
        size = max(_EXAMPLE_COUNT + 1, _EXAMPLE_POOL_SIZE // len(self.data.classes))
        names = self.data.encoder.explode_names(pd.Series(self.labels).loc[rows])
        pooled = names.groupby(names.to_numpy()).head(size)
        return [pooled.index[pooled == name].to_numpy() for name in self.data.classes]

    def _find_examples(self, row: int, class_index: int) -> list[int]:
        pool = self.example_pools[class_index]
        return self.embeddings.find_nearest(row, pool[self.groups[pool] != self.groups[row]], _EXAMPLE_COUNT)

    def _build_item(self, queue: str, row: int, issue: Any = None) -> dict[str, Any]:
        """Build one question for review.js; ``issue`` is a named tuple from the ranked label issues."""
        likeliest = np.argsort(-self.result.pred_probs.loc[row].to_numpy(), kind="stable")[:_LIKELIEST_COUNT].tolist()
        has_suggestion = issue and issue.suggested_label not in ("", issue.given_label)
        suggested = [self.data.classes.index(issue.suggested_label)] if has_suggestion else []
        example_classes = self.result.select_example_classes(self.table["given"][row], suggested, likeliest)
        duplicates = self.duplicates[row][:_RELATED_COUNT]
        same_group = np.setdiff1d(self.rows_by_group[self.groups[row]], [row, *duplicates])
        return {
            "queue": queue,
            "row": int(row),
            "flagged": bool(issue and issue.flagged),
            "score": issue.score if issue and not np.isnan(issue.score) else None,
            "suggested": suggested[0] if suggested else None,
            "likeliest": likeliest,
            "duplicates": duplicates,
            "sameGroup": self.embeddings.find_nearest(row, same_group, _RELATED_COUNT),
            "examples": [{"class": index, "rows": self._find_examples(row, index)} for index in example_classes],
        }

    def _read_metadata(self, rows: set[int]) -> dict[int, list[list[str]]]:
        """Read the table's other columns, without the true labels of an experiment."""
        if not isinstance(self.data, ImageTableDataModule):
            return {}
        table = self.data.label_table
        schema = table.schema
        hidden = [schema.image, schema.split, *schema.true_labels, *([] if schema.rater_id else schema.labels)]
        visible = table.cells.drop(columns=list(filter(None, hidden)))
        rows_by_file = {self.table["file"][row]: row for row in rows}
        is_shown = table.files.map(rows_by_file.__contains__).to_numpy()  # a directory's line repeats in the index
        metadata = defaultdict(list)
        for row, lines in visible[is_shown].groupby(table.files[is_shown].map(rows_by_file.get).to_numpy()):
            for name, cells in lines.items():
                if cells.any():
                    metadata[row].append([name, " | ".join(cells if cells.nunique() > 1 else cells[:1])])
        return metadata

    def _encode_images(self) -> dict[int, dict[str, object]]:
        item_rows = {item["row"] for item in self.items}
        context_rows = {row for item in self.items for row in item["duplicates"] + item["sameGroup"]}
        context_rows |= {row for item in self.items for examples in item["examples"] for row in examples["rows"]}
        large_size = max(640, round(_LARGE_SIZE * min(1, _MAX_LARGE_COUNT / max(1, len(item_rows))) ** 0.5))
        rows = sorted(item_rows | context_rows)
        metadata = self._read_metadata(item_rows)
        records = self.table.loc[rows, ["image", "file", "split", "verified"]].to_dict("index")

        bit_depth = self.data.bit_depth

        def encode_image(row: int) -> dict[str, object]:
            size = large_size if row in item_rows else _THUMBNAIL_SIZE
            pixels = decode_image(records[row].pop("file"), (size * 2 // 3,) * 2, bit_depth)
            image = Image.fromarray(pixels)  # drops EXIF data
            image.thumbnail((size, size))
            jpeg = io.BytesIO()
            image.save(jpeg, "JPEG", quality=88 if row in item_rows else 80)
            url = encode_data_url(jpeg.getvalue(), "image/jpeg")
            return records[row] | {"label": self.labels[row], "metadata": metadata.get(row, []), "url": url}

        return dict(zip(rows, map_in_threads(encode_image, rows), strict=True))

    def write_html(self, summary: AuditSummary, order: str, path: Path) -> None:
        content = {
            "auditId": summary.id,
            "classes": self.data.classes,
            "multiLabel": self.data.multi_label,
            "flaggedFirst": order != "random",
            "flaggedCount": summary.flagged,
            "items": self.items,
            "images": self._encode_images(),
        }
        interval = summary.estimated_noise_rate_interval
        rate = None if summary.estimated_noise_rate is None else format_rate(summary.estimated_noise_rate, interval)
        write_page("review.html", path, content=content, result=self.result, rate=rate, summary=summary, order=order)
