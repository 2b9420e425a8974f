"""Read tables as people save them: delimited text, JSON, workbooks, frames and data sets."""
