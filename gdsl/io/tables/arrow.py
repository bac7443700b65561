"""PyArrow, or an error that names the extra. Only what reads a table may import this."""

from gdsl.errors import import_extra

pa, pc, pcsv, pq = (
    import_extra(f"pyarrow{part}", "tables", "Reading a table")
    for part in ("", ".compute", ".csv", ".parquet")
)
