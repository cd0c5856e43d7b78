"""Sizes past which a file is refused. Each is well above real use."""

MB = 1 << 20

ROW_BYTES = 128 * MB
COLUMNS = 20_000
JSON_DEPTH = 100
WRAPPERS = 4  # zip or gzip inside one another
ZIP_MEMBERS = 100_000
NUMBERED_URLS = 100_000  # that a range such as {00..15} stands for
WHOLE_BYTES = 1024 * MB  # a workbook or a single JSON value, unpacked: these load whole
SHEET_CELLS = 100_000_000  # rows x columns up to the last filled cell: 32 bytes each, empty or not

# Text packs 3 to 20 times; deflate can reach 1,000.
UNPACKED_BYTES = 256 * MB
UNPACKED_RATIO = 200
