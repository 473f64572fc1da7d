"""Recognises unsupported label formats, so that an error message can name them."""

import re
from pathlib import Path

from cmt_dense.files import head

_NUMBER = r"-?[\d.]+"
_LIKE_COCO = {
    "COCO's panoptic format": r'"segments_info"',
    "Datumaro's JSON": r'"categories"\s*:\s*\{',
    "Darwin JSON (V7)": r'"schema_ref"|darwin\.v7labs',
    "SageMaker's JSON": r'"source-ref"|"image_size"\s*:\s*\[',
}
# The formats by suffix, each with a pattern. The first that is found in a file's head wins.
_MARKS = {
    ".json .jsonl .ndjson .manifest .geojson": {
        **_LIKE_COCO,
        "VIA's own JSON": r'"_via_|"shape_attributes"',
        "Supervisely's JSON": r'"classTitle"|"geometryType"',
        "CreateML's JSON": r'(?s)^\[.*"annotations".*"coordinates"',
        "Label Studio's JSON-MIN, in place of which it can export JSON": r'"annotation_id"',
        "Labelbox's JSON": r'"data_row"|"Labeled Data"',
        "Scalabel's JSON (BDD100K)": r'"box2d"|"poly2d"',
        "VoTT's JSON": r'(?s)"asset".*"regions"',
        "Cityscapes' polygons": r'"imgHeight"',
        "GeoJSON": r'"FeatureCollection"|"type"\s*:\s*"Feature"',
        "COCO's format for results, which lists no images": r'(?s)^\[.*"image_id".*"score"',
    },
    ".xml": {
        "the XML of MIT's LabelMe": r"<polygon>\s*<(username|pt)>",
        "roLabelImg's XML": r"<robndbox>",
        "Aperio's or ASAP's XML": r"<Annotations[\s>]|<ASAP_Annotations",
        "dlib's XML": r"(?s)<dataset>.*<images>",
    },
    ".txt": {
        "MOT's or VisDrone's format": rf"^(?:{_NUMBER},){{7,9}}{_NUMBER},?\s",
        "the one-file format of Keras YOLO": r"^\S+\.\w+ (?:\d+,){4}\d+",
        "WIDER FACE's format": r"^\S+\.jpg\s+\d+\s+\d+ \d+ \d+ \d+",
    },
    ".csv": {
        "VIA's own CSV": r"region_shape_attributes",
        "Label Studio's CSV, in place of which it can export JSON": r"(?s)annotation_id.*lead_time",
        "a CSV of run-length masks": r"(?i)EncodedPixels",
    },
    ".tfrecord .record .tfrecords": {"TFRecord": ""},
    ".xlsx .xls .ods": {"a spreadsheet's own format. Save it as CSV": ""},
    ".parquet": {"Parquet": ""},
    ".shp .gpkg": {"a GIS format": ""},
    ".roi": {"ImageJ's format for regions": ""},
    ".zip .tar .tgz .7z .rar": {"an archive. Unpack it": ""},
}
_BY_SUFFIX = {suffix: marks for suffixes, marks in _MARKS.items() for suffix in suffixes.split()}


def format_of(file: Path) -> str | None:
    """Returns the name of a file's unsupported format, worded to follow "it is in", or None."""
    marks = _BY_SUFFIX.get(file.suffix.lower(), {})
    start = head(file) if any(marks.values()) else ""
    return next((name for name, mark in marks.items() if re.search(mark, start)), None)


def resembles_coco(start: str) -> bool:
    """Whether the start of a JSON file shows another format that only looks like COCO's."""
    return any(re.search(mark, start) for mark in _LIKE_COCO.values())
