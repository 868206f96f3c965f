"""The output formats of a report: tables, LaTeX and figures."""
