"""Sphinx's settings. The source directory is the repository, so the pages keep the links that work in a clone."""

project = html_title = "Bochner"
root_doc = "docs/index"
include_patterns = ["*.md", "cluster/README.md", "docs/*.md", "docs/index.rst"]
exclude_patterns = [".*", "build", "runs", "src", "tests"]
extensions = ["myst_parser"]
myst_heading_anchors = 4
html_theme = "furo"
html_show_copyright = html_show_sourcelink = False
smartquotes = False  # it would turn the -- of flags into dashes
